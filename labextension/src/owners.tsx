/** Draws a notebook or another program, with its processes and what can be done about them. */

import { LabIcon, closeIcon, stopIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Actions, IProgress } from './actions';
import { pauseIcon, powerIcon } from './icons';
import { Name, Text } from './text';
import { IButton, IHolding, IOwner, IPlace, ISession, IUser } from './view';

/** The actions that are drawn as an icon at the end of a line. The others get words, below it. */
const ICONS: Record<string, LabIcon> = { suspend: pauseIcon, shutdown: powerIcon, stop: stopIcon };

/** A longer name gets the whole line, and the total goes below it. */
const MAX_NAME_BESIDE_TOTAL = 14;

type Draw = (button: IButton) => JSX.Element;

/** An owner's line, with its holdings below. `current` marks the notebook in front. */
export function Owner(props: { owner: IOwner; current: boolean; actions: Actions }): JSX.Element {
  const { owner, current, actions } = props;
  const { key, name, folder, user } = owner;
  const [session, ...sharers] = owner.sessions;
  const progress = actions.progress.get(key);
  const item = React.useRef<HTMLLIElement>(null);
  const total = owner.total && <Text className="tfa-total" of={owner.total} />;
  const isLong = name.text.length > MAX_NAME_BESIDE_TOTAL;

  const draw: Draw = button => {
    const { action, text, tooltip } = button;
    const icon = ICONS[action];
    // Not `disabled`, which would take the keyboard's focus away.
    const waits = actions.waits(key, button);
    return (
      <button
        key={action}
        className={`${icon ? 'tfa-button' : 'tfa-worded'} tfa-${action}`}
        title={tooltip}
        aria-label={icon && tooltip}
        aria-disabled={waits || undefined}
        onClick={() => {
          if (!waits) {
            // The button may be gone afterwards, which would send the keyboard to the page's top.
            item.current?.focus();
            void actions.press(owner, button);
          }
        }}
      >
        {icon ? <icon.react tag="span" width="16px" height="16px" /> : text}
      </button>
    );
  };
  const link = (to: ISession, text: string, className: string) => (
    <button className={`tfa-link ${className}`} title={`Open ${to.path}`} onClick={() => void actions.open(to)}>
      <Name text={text} />
    </button>
  );

  return (
    <li className="tfa-owner" aria-current={current || undefined} ref={item} tabIndex={-1}>
      <div className="tfa-line">
        <span className="tfa-dot" style={{ color: owner.colour }} />
        {session?.path ? (
          link(session, name.text, 'tfa-name')
        ) : (
          <Name className="tfa-name" text={name.text} tooltip={name.tooltip} />
        )}
        <span className="tfa-grow" />
        {!isLong && total}
        {owner.buttons.map(draw)}
      </div>
      {(user || folder || (isLong && total)) && (
        <div className="tfa-line tfa-below">
          {user && <Name className="tfa-muted tfa-user" text={user} tooltip={user} />}
          {folder && <Name className="tfa-muted" text={`${folder}/`} tooltip={name.tooltip} />}
          <span className="tfa-grow" />
          {isLong && total}
        </div>
      )}
      {sharers.map(sharer => (
        <div className="tfa-line tfa-below" key={sharer.path}>
          <span className="tfa-muted">shared with</span>
          {link(sharer, sharer.name, '')}
        </div>
      ))}
      <ul>
        {owner.holdings.map((holding, index) => (
          // A key that follows the process keeps the focus on its buttons. One pid may have
          // several places in the queue.
          <Holding
            key={`${holding.process.pid} ${holding.state === 'held' || index}`}
            {...{ holding, owner, draw }}
          />
        ))}
      </ul>
      {progress && (
        <Progress
          {...progress}
          onDismiss={() => {
            item.current?.focus();
            actions.show(key, null);
          }}
        />
      )}
    </li>
  );
}

/** Says that a click is being carried out, or what came of it. */
function Progress({ state, text, onDismiss }: IProgress & { onDismiss: () => void }): JSX.Element {
  return (
    <div className={`tfa-line tfa-progress tfa-is-${state}`}>
      <span className="tfa-grow tfa-breaks" role={state === 'refused' ? 'alert' : 'status'}>
        {text}
      </span>
      {state !== 'under-way' && (
        <button className="tfa-button" title="Dismiss" aria-label="Dismiss" onClick={onDismiss}>
          <closeIcon.react tag="span" width="16px" height="16px" />
        </button>
      )}
    </div>
  );
}

/** One process: its figure, its details, and a kept worker's countdown. */
function Holding(props: { holding: IHolding; owner: IOwner; draw: Draw }): JSX.Element {
  const { holding, owner, draw } = props;
  const icons = holding.buttons.filter(button => ICONS[button.action]);
  const worded = holding.buttons.filter(button => !ICONS[button.action]);
  return (
    <li className="tfa-holding">
      <div className="tfa-line" hidden={owner.lone}>
        <Name className="tfa-grow" {...holding.label} />
        <Text className={`tfa-figure tfa-is-${holding.state}`} of={holding.figure} />
        {icons.length ? icons.map(draw) : owner.kernel && <span className="tfa-no-button" />}
      </div>
      <div className="tfa-line tfa-muted tfa-wrap">
        <Text className="tfa-breaks" of={holding.details} />
        {holding.idle && <Text className="tfa-idle" of={holding.idle} />}
      </div>
      {holding.note && (
        <div className={`tfa-muted tfa-breaks ${holding.overShare ? 'tfa-is-over' : ''}`}>{holding.note}</div>
      )}
      {(holding.countdown || worded.length > 0) && (
        <div className="tfa-line tfa-wrap tfa-offers">
          <span className="tfa-grow tfa-muted">{holding.countdown}</span>
          {worded.map(draw)}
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
        <span className="tfa-name tfa-clip">{place.remainder}</span>
        <span className="tfa-grow tfa-muted">{place.label}</span>
        <span className="tfa-total">{place.unattributed}</span>
      </div>
    </li>
  );
}

/** One user's totals. They are only information, so there are no buttons. */
export function User({ user }: { user: IUser }): JSX.Element {
  return (
    <li className="tfa-totals">
      <div className="tfa-line">
        <Name className="tfa-name tfa-grow" text={user.name} tooltip={user.name} />
        <span className="tfa-total">{user.total}</span>
      </div>
      <div className="tfa-line tfa-muted tfa-wrap">
        <span className="tfa-breaks">{user.details}</span>
        {user.idle && <Text className="tfa-idle" of={user.idle} />}
      </div>
    </li>
  );
}
