/** The sidebar: the cards, and who holds them. */

import { ReactWidget } from '@jupyterlab/apputils';
import { Message } from '@lumino/messaging';
import * as React from 'react';

import { Actions } from './actions';
import { IHoldings, IOwner, NOTEWORTHY } from './holdings';
import { gpuIcon } from './icons';
import { Monitor } from './model';
import { Owner, Unattributed } from './owners';
import { Place } from './places';

/** Beyond this many cards, each is drawn smaller. */
const ROOMY = 2;
/** Beyond this many, they would push the notebooks out of sight, so they come last. */
const MANY = 4;

export class Sidebar extends ReactWidget {
  constructor(
    private readonly monitor: Monitor,
    private readonly actions: Actions
  ) {
    super();
    this.id = 'tfalloc-sidebar';
    this.title.icon = gpuIcon;
    this.title.caption = 'GPU Monitor';
    this.addClass('tfa-sidebar');
    this.node.tabIndex = -1;
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', 'GPU Monitor');
    monitor.changed.connect(() => this.isVisible && this.update(), this);
  }

  /** Notebook 7 and JupyterLab hide a side panel in different ways; all end in one of these. */
  override processMessage(message: Message): void {
    super.processMessage(message);
    if (/^after-(show|hide|attach|detach)$/.test(message.type)) {
      this.monitor.setWatching('sidebar', this.isVisible);
      this.update();
    }
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  render(): JSX.Element {
    const { holdings, problem } = this.monitor;
    return (
      <>
        {problem && (
          <p className="tfa-problem" role="alert">
            {problem} Trying again…
          </p>
        )}
        {holdings ? this.renderHoldings(holdings) : !problem && <p className="tfa-note">Loading…</p>}
      </>
    );
  }

  private renderHoldings({ snapshot, places, owners }: IHoldings): JSX.Element {
    const { history, currentKernel, problem } = this.monitor;
    const hasCards = snapshot.cards.length > 0;
    const ours = owners.filter(owner => owner.kernel);
    const others = owners.filter(owner => !owner.kernel);
    const unattributed = places.filter(place => place.card && place.unattributed >= NOTEWORTHY);
    const notices = snapshot.notices.map(notice => (
      <p className="tfa-note" key={notice}>
        {notice}
      </p>
    ));
    const draw = (owner: IOwner) => (
      <Owner
        key={owner.key}
        owner={owner}
        current={owner.kernel?.id === currentKernel}
        actions={this.actions}
        now={snapshot.time}
      />
    );
    const cards = (
      <Section
        title={hasCards ? 'Cards' : 'Host memory'}
        aside={snapshot.driver && `driver ${snapshot.driver}`}
      >
        <ul className={places.length > ROOMY ? 'tfa-compact' : undefined}>
          {places.map(place => (
            <Place key={place.label} place={place} samples={history.get(place.label) ?? []} />
          ))}
        </ul>
      </Section>
    );
    return (
      <div className={problem ? 'tfa-stale' : undefined}>
        {!hasCards && notices}
        {places.length <= MANY && cards}
        <Section title="Notebooks">
          <ul>{ours.map(draw)}</ul>
          {!ours.length && (
            <p className="tfa-note">
              {hasCards ? 'None of your notebooks is listed on a GPU.' : 'No kernel is running.'}
            </p>
          )}
        </Section>
        {others.length + unattributed.length > 0 && (
          <Section title="Others">
            <ul>
              {others.map(draw)}
              {unattributed.map(place => (
                <Unattributed key={place.label} place={place} />
              ))}
            </ul>
          </Section>
        )}
        {places.length > MANY && cards}
        {hasCards && notices}
      </div>
    );
  }
}

function Section(props: React.PropsWithChildren<{ title: string; aside?: string | null }>) {
  return (
    <details className="tfa-section" open>
      <summary>
        <h2>{props.title}</h2>
        <span className="tfa-clip tfa-muted">{props.aside}</span>
      </summary>
      {props.children}
    </details>
  );
}
