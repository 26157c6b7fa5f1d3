/** Draws the dialog that says what an action would end. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import * as React from 'react';

import { IButton, IDialog } from './view';

/** Returns the user's choice. Cancel is the default, so a stray Enter destroys nothing. */
export async function choose({ title, paragraphs, choices }: IDialog): Promise<IButton | null> {
  const body = (
    <div className="tfa-dialog">
      {paragraphs.map(({ text, items }, index) => (
        <React.Fragment key={index}>
          <p>{text}</p>
          {items.length > 0 && (
            <ul>
              {items.map((item, index) => (
                <li key={index}>{item}</li>
              ))}
            </ul>
          )}
        </React.Fragment>
      ))}
    </div>
  );
  const buttons = choices.map(({ text }, index) =>
    (index < choices.length - 1 ? Dialog.okButton : Dialog.warnButton)({ label: text })
  );
  const { button } = await showDialog({
    title,
    body,
    buttons: [Dialog.cancelButton(), ...buttons],
    defaultButton: 0
  });
  return choices.find(choice => button.accept && choice.text === button.label) ?? null;
}
