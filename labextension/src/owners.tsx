/** Draws a notebook or another program, with its processes and what can be done about them. */

import { LabIcon, closeIcon, stopIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Actions, ISuspension } from './actions';
import { pauseIcon, powerIcon } from './icons';
import { Text } from './text';
import { IHolding, IOwner, IPlace } from './view';

/** An owner's line, with its holdings below. `current` marks the notebook in front. */
export function Owner(props: { owner: IOwner; current: boolean; actions: Actions }): JSX.Element {
  const { owner, current, actions } = props;
  const { key, kernel, name, suspend } = owner;
  const suspension = actions.suspensions.get(key);
  const item = React.useRef<HTMLLIElement>(null);
  // Suspend and Dismiss vanish when pressed, which would send the keyboard to the top of the page.
  const keepFocus = () => item.current?.focus();
  return (
    <li className="tfa-owner" aria-current={current || undefined} ref={item} tabIndex={-1}>
      <div className="tfa-line">
        <span className="tfa-dot" style={{ color: owner.colour }} />
        {kernel?.path ? (
          <button
            className="tfa-name tfa-breaks"
            title={`Open ${name.tooltip}`}
            onClick={() => void actions.open(kernel)}
          >
            {breakable(name.text)}
          </button>
        ) : (
          <Text className="tfa-name tfa-clip" of={name} />
        )}
        <span className="tfa-aside tfa-clip tfa-muted">{owner.aside}</span>
        {owner.total && <Text className="tfa-total" of={owner.total} />}
        {suspend && suspension?.state !== 'under-way' && (
          <IconButton
            icon={pauseIcon}
            className="tfa-harmless"
            label={`Suspend ${name.text}: free its GPU memory, and keep its variables`}
            onClick={() => {
              keepFocus();
              void actions.suspend(key, suspend);
            }}
          />
        )}
        {kernel && (
          <IconButton
            icon={powerIcon}
            label={`Shut down the kernel of ${name.text}`}
            onClick={() => void actions.shutDown(kernel, name.text)}
          />
        )}
      </div>
      <ul>
        {owner.holdings.map((holding, index) => (
          // A key that follows the process keeps the focus on its buttons. One pid may have
          // several of the other rows.
          <Holding
            key={holding.state === 'held' ? `${holding.process.pid} ${holding.place}` : index}
            {...{ holding, owner, actions }}
          />
        ))}
      </ul>
      {suspension && (
        <Suspension
          {...suspension}
          onDismiss={() => {
            keepFocus();
            actions.dismiss(key);
          }}
        />
      )}
    </li>
  );
}

/** Says that a click on Suspend is being carried out, or what came of it. */
function Suspension(props: ISuspension & { onDismiss: () => void }): JSX.Element {
  const { state, text, onDismiss } = props;
  return (
    <div className={`tfa-line tfa-suspension tfa-is-${state}`}>
      <span className="tfa-grow tfa-breaks" role={state === 'refused' ? 'alert' : 'status'}>
        {text}
      </span>
      {state !== 'under-way' && (
        <IconButton icon={closeIcon} className="tfa-harmless" label="Dismiss" onClick={onDismiss} />
      )}
    </div>
  );
}

/** Lets a long name wrap at its punctuation, since the end is often what tells two apart. */
function breakable(name: string): JSX.Element[] {
  return name.split(/(?=[._])/).map((part, index) => (
    <React.Fragment key={index}>
      {part}
      <wbr />
    </React.Fragment>
  ));
}

/** One process in one place: its figure, its details, and a kept worker's countdown. */
function Holding(props: { holding: IHolding; owner: IOwner; actions: Actions }): JSX.Element {
  const { holding, owner, actions } = props;
  const { process, stop } = holding;
  return (
    <li className="tfa-holding">
      <div className="tfa-line" hidden={owner.lone}>
        <Text className="tfa-grow tfa-clip" of={holding.label} />
        <Text className={`tfa-figure tfa-is-${holding.state}`} of={holding.figure} />
        {stop ? (
          <IconButton
            icon={stopIcon}
            label={stop.label}
            onClick={() => void actions.stop(process, stop)}
          />
        ) : (
          owner.kernel && <span className="tfa-no-button" />
        )}
      </div>
      <div className="tfa-line tfa-muted tfa-wrap">
        <span>{holding.details}</span>
        {holding.idle && (
          <span className="tfa-idle" title="It holds GPU memory while its kernel runs nothing">
            {holding.idle}
          </span>
        )}
      </div>
      {holding.note && <div className="tfa-muted tfa-breaks">{holding.note}</div>}
      {(holding.countdown || holding.releasable) && (
        <div className="tfa-line tfa-wrap tfa-kept">
          <span className="tfa-grow tfa-muted">{holding.countdown}</span>
          {holding.releasable && (
            <button
              className="tfa-release"
              title="Its values go back to the notebook first"
              onClick={() => void actions.release(process, holding.releaseWarning)}
            >
              Release now
            </button>
          )}
        </div>
      )}
    </li>
  );
}

/** The line for a GPU's memory that is no process's. */
export function Unattributed({ place }: { place: IPlace }): JSX.Element {
  return (
    <li className="tfa-owner" title="The driver counts this memory as used, and names no process">
      <div className="tfa-line">
        <span className="tfa-dot tfa-unattributed" />
        <span className="tfa-name tfa-clip">Unattributed</span>
        <span className="tfa-aside tfa-clip tfa-muted">{place.label}</span>
        <span className="tfa-total">{place.unattributed}</span>
      </div>
    </li>
  );
}

function IconButton(props: {
  icon: LabIcon;
  label: string;
  className?: string;
  onClick: () => void;
}): JSX.Element {
  const { icon, label, className = '', onClick } = props;
  return (
    <button className={`tfa-button ${className}`} title={label} aria-label={label} onClick={onClick}>
      <icon.react tag="span" width="16px" height="16px" />
    </button>
  );
}
