/** Draws the server's words. */

import * as React from 'react';

import { IText } from './view';

/** A span with its tooltip. Children, such as a legend's key, come before the words. */
export function Text(props: React.PropsWithChildren<{ of: IText; className?: string }>) {
  return (
    <span className={props.className} title={props.of.tooltip ?? undefined}>
      {props.children}
      {props.of.text}
    </span>
  );
}
