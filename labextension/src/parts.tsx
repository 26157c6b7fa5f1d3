/** Draws the parts that the sidebar's sections have in common. */

import * as React from 'react';

import { IEntry, ISegment } from './view';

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

export function Bar({ segments }: { segments: ISegment[] }): JSX.Element {
  return (
    <div className="tfa-bar" role="img" aria-label={segments.map(({ tooltip }) => tooltip).join(', ')}>
      {segments.map(({ kind, percent, colour, tooltip }, index) => (
        <span key={index} className={`tfa-${kind}`} style={{ width: `${percent}%`, color: colour }} title={tooltip} />
      ))}
    </div>
  );
}

/** A row that opens. Its children exist only while it is open, and so ask for nothing before. */
export function Fold({ summary, children }: React.PropsWithChildren<{ summary: JSX.Element }>) {
  const [isOpen, setOpen] = React.useState(false);
  return (
    <details onToggle={event => setOpen(event.currentTarget.open)}>
      <summary>{summary}</summary>
      {isOpen && <div className="tfa-body">{children}</div>}
    </details>
  );
}

/** A name and its figure on one line, with any details and children below. */
export function Entry({ entry, children }: React.PropsWithChildren<{ entry: IEntry }>) {
  return (
    <li className="tfa-entry">
      <div className="tfa-line">
        <Name className="tfa-grow" {...entry.name} />
        <span>{entry.figure}</span>
      </div>
      {entry.details?.map((line, index) => (
        <p className="tfa-muted" key={index}>
          {line}
        </p>
      ))}
      {children}
    </li>
  );
}
