/** Draws a notebook or another program: a row that opens to show what it holds, and its buttons. */

import * as React from 'react';

import { Actions } from './actions';
import { Api } from './api';
import { Bar, Entry, Fold, Name } from './parts';
import { IButton, IOwner, ISession, IVariables } from './view';

/** `current` marks the notebook in front. */
export function Owner(props: { owner: IOwner; current: boolean; actions: Actions }): JSX.Element {
  const { owner, current, actions } = props;
  const { key, name, state, total, segments } = owner;
  const [session, ...sharers] = owner.sessions;
  const progress = actions.progress.get(key);
  const item = React.useRef<HTMLLIElement>(null);
  /** A button may be gone after its click, which would send the keyboard to the page's top. */
  const keepFocus = () => item.current?.focus();

  const draw = (button: IButton) => {
    // Not `disabled`, which would take the keyboard's focus away.
    const waits = actions.waits(key, button);
    return (
      <div key={button.action} className={button.effect && 'tfa-offer'}>
        <button
          className={`tfa-button tfa-${button.action}`}
          title={button.tooltip}
          aria-disabled={waits || undefined}
          onClick={() => waits || (keepFocus(), actions.press(owner, button))}
        >
          {button.text}
        </button>
        {button.effect && <p>{button.effect}</p>}
      </div>
    );
  };
  const link = (to: ISession, text: string) => (
    <button className="tfa-link tfa-name" title={`Open ${to.path}`} onClick={() => void actions.open(to)}>
      <Name text={text} />
    </button>
  );
  const stateText = <span className={`tfa-state tfa-is-${state.kind}`}>{state.text}</span>;
  const summary = (
    <>
      <div className="tfa-line">
        {session?.path ? link(session, name.text) : <Name className="tfa-name" {...name} />}
        <span className="tfa-grow" />
        {total === null ? stateText : <span className="tfa-total">{total}</span>}
      </div>
      {total !== null && (
        <>
          {segments.length > 0 && <Bar segments={segments} />}
          <div className="tfa-line tfa-wrap">
            {stateText}
            <p className="tfa-muted">{owner.where}</p>
          </div>
          {owner.origin && <Name className="tfa-muted" text={owner.origin} tooltip={name.tooltip} />}
          {owner.alerts.map((alert, index) => (
            <p className="tfa-alert" key={index}>
              {alert}
            </p>
          ))}
        </>
      )}
    </>
  );

  return (
    <li className={`tfa-owner ${total === null ? 'tfa-dim' : ''}`} aria-current={current || undefined} ref={item} tabIndex={-1}>
      <Fold summary={summary}>
        {total === null && <p>{owner.origin}</p>}
        <ul className="tfa-legend">
          {segments.map(({ kind, colour, tooltip }) => (
            <li className="tfa-line" key={kind}>
              <span className={`tfa-key tfa-${kind}`} style={{ color: colour }} />
              {tooltip}
            </li>
          ))}
        </ul>
        {sharers.map(sharer => (
          <div className="tfa-line" key={sharer.path}>
            <span className="tfa-muted">shared with</span>
            {link(sharer, sharer.name)}
          </div>
        ))}
        {owner.variables && <Variables {...owner.variables} api={actions.monitor.api} />}
        <div className="tfa-buttons">{owner.buttons.map(draw)}</div>
        <ul className="tfa-processes">
          {owner.processes.map(entry => (
            <Entry key={entry.key} entry={entry}>
              <div className="tfa-buttons">{entry.buttons?.map(draw)}</div>
            </Entry>
          ))}
        </ul>
      </Fold>
      {progress && (
        <div className={`tfa-line tfa-progress tfa-is-${progress.state}`}>
          <p className="tfa-grow" role={progress.state === 'refused' ? 'alert' : 'status'}>
            {progress.text}
          </p>
          {progress.state !== 'under-way' && (
            <button title="Dismiss" aria-label="Dismiss" onClick={() => (keepFocus(), actions.show(key, null))}>
              ×
            </button>
          )}
        </div>
      )}
    </li>
  );
}

/** The largest variables. Finding them takes the kernel's time, so it is asked once per revision. */
function Variables({ process, revision, api }: NonNullable<IOwner['variables']> & { api: Api }) {
  const [found, setFound] = React.useState<IVariables>({ view: [], message: 'Looking for variables…' });
  React.useEffect(() => {
    let isWanted = true;
    void api
      .variables(process)
      .catch((error: Error) => ({ view: [], message: error.message }))
      .then(answer => isWanted && setFound(answer));
    return () => void (isWanted = false);
  }, [revision]);
  return (
    <ul className="tfa-variables" aria-label="Largest variables">
      {found.view.map((entry, index) => (
        <Entry key={index} entry={entry} />
      ))}
      {found.message && <li className="tfa-muted">{found.message}</li>}
    </ul>
  );
}
