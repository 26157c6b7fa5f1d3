/** A notebook or another program, with its processes and what can be done about them. */

import { LabIcon, stopIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Actions } from './actions';
import { duration, part, role, roughDuration, shortCommand, size } from './format';
import { IHolding, IOwner, IPlace, isIdle } from './holdings';
import { powerIcon } from './icons';

interface IContext {
  actions: Actions;
  /** The server's clock, which may differ from the browser's. */
  now: number;
}

export function Owner(props: IContext & { owner: IOwner; current: boolean }): JSX.Element {
  const { owner, current, actions, now } = props;
  const { kernel, process, name } = owner;
  const title = process.notebook ?? process.command ?? process.unknown['user'];
  const folder = kernel?.path?.split('/').slice(0, -1).join('/');
  const aside = kernel ? folder : process.user;
  const holds = owner.holdings.some(holding => holding.state === 'held');
  return (
    <li className="tfa-owner" aria-current={current || undefined}>
      <div className="tfa-line">
        <span className="tfa-dot" style={{ color: owner.colour }} />
        {kernel?.path ? (
          <button
            className="tfa-name tfa-breaks"
            title={`Open ${title}`}
            onClick={() => void actions.open(kernel)}
          >
            {breakable(name)}
          </button>
        ) : (
          <span className="tfa-name tfa-clip" title={title}>
            {name}
          </span>
        )}
        <span className="tfa-aside tfa-clip tfa-muted">{aside}</span>
        {holds && (
          <span className="tfa-total" title={process.unknown['memory']}>
            {size(owner.memory)}
          </span>
        )}
        {kernel && (
          <IconButton
            icon={powerIcon}
            label={`Shut down the kernel of ${name}`}
            onClick={() => void actions.shutDown(kernel, name)}
          />
        )}
      </div>
      <ul>
        {owner.holdings.map((holding, index) => (
          <Holding
            key={holding.state === 'held' ? `${holding.process.pid} ${holding.place}` : index}
            {...{ holding, actions, now }}
          />
        ))}
      </ul>
    </li>
  );
}

/** A long name wraps at its punctuation, since the end is often what tells two apart. */
function breakable(name: string): JSX.Element[] {
  return name.split(/(?=[._])/).map((part, index) => (
    <React.Fragment key={index}>
      {part}
      <wbr />
    </React.Fragment>
  ));
}

function Holding({ holding, actions, now }: IContext & { holding: IHolding }): JSX.Element {
  const { process, owner, place, state } = holding;
  const ours = !!owner.kernel && state === 'held';
  const stoppable = ours && ['worker', 'kept', 'task', 'child'].includes(process.role ?? '');
  const resting = process.role === 'kept' && !!process.release_at;
  const share = process.share === null ? '' : size(process.share);
  const figure = {
    held: process.share === null ? size(holding.memory) : part(holding.memory, process.share),
    reserved: `${share} reserved`,
    waiting: `waiting for ${share}`
  }[state];
  const age = process.started === null ? '' : ` · ${roughDuration(now - process.started)}`;
  // The owner's own line already has the figure of a lone kernel or program.
  const lone = owner.holdings.length === 1 && !share && (process.role ?? 'kernel') === 'kernel';
  return (
    <li className="tfa-holding">
      <div className="tfa-line" hidden={lone}>
        <span className="tfa-grow tfa-clip" title={process.command ?? process.unknown['command']}>
          {process.role === 'child' ? shortCommand(process) : role(process)}
        </span>
        <span className={`tfa-figure tfa-is-${state}`} title={process.unknown['memory']}>
          {figure}
        </span>
        {stoppable ? (
          <IconButton
            icon={stopIcon}
            label={`Stop ${role(process).toLowerCase()} of ${owner.name}`}
            onClick={() => void actions.stop(holding)}
          />
        ) : (
          owner.kernel && <span className="tfa-no-button" />
        )}
      </div>
      <div className="tfa-line tfa-muted tfa-wrap">
        <span>
          {place} · pid {process.pid}
          {age}
        </span>
        {isIdle(holding) && <IdleMark since={owner.kernel?.last_activity ?? now} now={now} />}
      </div>
      {resting && (
        <div className="tfa-line tfa-wrap tfa-kept">
          <span className="tfa-grow tfa-muted">{countdown((process.release_at ?? 0) - now)}</span>
          {ours && (
            <button
              className="tfa-release"
              title="Its values go back to the notebook first"
              onClick={() => void actions.release(holding)}
            >
              Release now
            </button>
          )}
        </div>
      )}
    </li>
  );
}

function countdown(seconds: number): string {
  const whole = Math.floor(seconds);
  const clock = `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, '0')}`;
  return whole < 1 ? 'Releasing…' : `Release in ${whole < 3600 ? clock : duration(whole)}`;
}

function IdleMark({ since, now }: { since: number; now: number }): JSX.Element {
  return (
    <span className="tfa-idle" title="It holds GPU memory while its kernel runs nothing">
      idle{now - since >= 60 && ` ${roughDuration(now - since)}`}
    </span>
  );
}

export function Unattributed({ place }: { place: IPlace }): JSX.Element {
  return (
    <li className="tfa-owner" title="The driver counts this memory as used, and names no process">
      <div className="tfa-line">
        <span className="tfa-dot tfa-unattributed" />
        <span className="tfa-name tfa-clip">Unattributed</span>
        <span className="tfa-aside tfa-clip tfa-muted">{place.label}</span>
        <span className="tfa-total">{size(place.unattributed)}</span>
      </div>
    </li>
  );
}

function IconButton(props: { icon: LabIcon; label: string; onClick: () => void }): JSX.Element {
  const { icon, label, onClick } = props;
  return (
    <button className="tfa-button" title={label} aria-label={label} onClick={onClick}>
      <icon.react tag="span" width="16px" height="16px" />
    </button>
  );
}
