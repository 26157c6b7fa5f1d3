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

/** How many characters of a name stay when it is cut: enough for `_v2.ipynb` and a few more. */
const TAIL = 11;

/** A name that is cut in the middle if it must be, since its end often tells it from another. */
export function Name(props: { text: string; tooltip?: string | null; className?: string }) {
  const characters = [...props.text];
  const cut = characters.length > TAIL + 1 ? Math.max(characters.length - TAIL, characters.length >> 1) : Infinity;
  return (
    <span className={`tfa-cut ${props.className ?? ''}`} title={props.tooltip ?? undefined}>
      <span>{characters.slice(0, cut).join('')}</span>
      <span>{characters.slice(cut).join('')}</span>
    </span>
  );
}
