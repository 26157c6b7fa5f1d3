/** Draws the sidebar: the GPUs, and who holds them. */

import { ReactWidget } from '@jupyterlab/apputils';
import { Message } from '@lumino/messaging';
import * as React from 'react';

import { Actions } from './actions';
import { gpuIcon } from './icons';
import { Monitor } from './monitor';
import { Owner, Unattributed, User } from './owners';
import { Place } from './places';
import { IOwner, ISnapshot } from './view';

/** Beyond this many GPUs, each is drawn smaller. */
const MAX_FULL_SIZE_PLACES = 2;
/** Beyond this many, they would push the notebooks out of sight, so they come last. */
const MAX_LEADING_PLACES = 4;

const { compare } = new Intl.Collator(undefined, { numeric: true });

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

  /**
   * Tells the monitor whether the sidebar is on show. Notebook 7 and JupyterLab hide a side panel
   * in different ways, all of which end in one of these messages.
   */
  override processMessage(message: Message): void {
    super.processMessage(message);
    if (/^after-(show|hide|attach|detach)$/.test(message.type)) {
      this.monitor.setWatching('sidebar', this.isVisible);
      this.update();
    }
  }

  protected override onActivateRequest(): void {
    if (!this.node.contains(document.activeElement)) {
      this.node.focus();
    }
  }

  render(): JSX.Element {
    const { snapshot, problem } = this.monitor;
    return (
      <>
        {problem && (
          <p className="tfa-problem" role="alert">
            {problem} Trying again…
          </p>
        )}
        {snapshot ? this.renderSections(snapshot) : !problem && <p className="tfa-note">Loading…</p>}
      </>
    );
  }

  /** Draws the places, this server's notebooks, the other owners and the notices. */
  private renderSections(snapshot: ISnapshot): JSX.Element {
    const { places, users } = snapshot.view;
    const owners = [...snapshot.view.owners].sort(byName);
    const { history, currentKernel, problem } = this.monitor;
    const hasGpus = snapshot.cards.length > 0;
    const ours = owners.filter(owner => owner.kernel);
    const others = owners.filter(owner => !owner.kernel);
    const unattributed = places.filter(place => place.unattributed);
    const notices = snapshot.notices.map(notice => (
      <p className="tfa-note" key={notice}>
        {notice}
      </p>
    ));
    const draw = (owner: IOwner) => {
      const current = owner.kernel?.id === currentKernel;
      return <Owner key={owner.key} owner={owner} current={current} actions={this.actions} />;
    };
    const placesSection = (
      <Section
        title={hasGpus ? 'GPUs' : 'Host memory'}
        aside={snapshot.driver && `driver ${snapshot.driver}`}
      >
        <ul className={places.length > MAX_FULL_SIZE_PLACES ? 'tfa-compact' : undefined}>
          {places.map(place => (
            <Place key={place.label} place={place} samples={history.get(place.label) ?? []} />
          ))}
        </ul>
      </Section>
    );
    return (
      <div className={problem ? 'tfa-stale' : undefined}>
        {!hasGpus && notices}
        {places.length <= MAX_LEADING_PLACES && placesSection}
        <Section title="Notebooks">
          <ul>{ours.map(draw)}</ul>
          {!ours.length && (
            <p className="tfa-note">
              {hasGpus ? 'None of your notebooks is listed on a GPU.' : 'No kernel is running.'}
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
        {users.length > 0 && (
          <Section title="Users">
            <ul>
              {users.map(user => (
                <User key={user.name} user={user} />
              ))}
            </ul>
          </Section>
        )}
        {places.length > MAX_LEADING_PLACES && placesSection}
        {hasGpus && notices}
      </div>
    );
  }
}

/**
 * Orders owners by name, as the browser's language does. By size, a button could move away under
 * the pointer.
 */
function byName(a: IOwner, b: IOwner): number {
  return compare(a.name.text, b.name.text) || compare(a.folder, b.folder) || compare(a.key, b.key);
}

/** A part of the sidebar that folds away. */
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
