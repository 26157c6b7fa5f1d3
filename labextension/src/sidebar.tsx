/** Draws the sidebar: the GPUs, and who holds them. */

import { ReactWidget } from '@jupyterlab/apputils';
import { Message } from '@lumino/messaging';
import * as React from 'react';

import { Actions } from './actions';
import { gpuIcon } from './icons';
import { Monitor } from './monitor';
import { Owner } from './owners';
import { Entry } from './parts';
import { Place } from './places';
import { IOwner, ISnapshot } from './view';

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

  private renderSections({ cards, view }: ISnapshot): JSX.Element {
    const { history, currentKernel, problem } = this.monitor;
    return (
      <div className={problem ? 'tfa-stale' : undefined}>
        <Section title={cards.length ? 'GPUs' : 'Host memory'} aside="room" open>
          {view.places.map(place => (
            <Place key={place.label} place={place} samples={history.get(place.label) ?? []} />
          ))}
        </Section>
        <Section title="Notebooks" aside="held" open>
          {[...view.owners].sort(inOrder).map(owner => (
            <Owner key={owner.key} owner={owner} current={owner.kernel?.id === currentKernel} actions={this.actions} />
          ))}
          {view.remarks.map(remark => (
            <li className="tfa-note" key={remark}>
              {remark}
            </li>
          ))}
        </Section>
        {view.users.length > 0 && (
          <Section title="Users">
            {view.users.map(user => (
              <Entry key={user.name.text} entry={user} />
            ))}
          </Section>
        )}
      </div>
    );
  }
}

/**
 * Orders owners by rank, and then by name as the browser's language does. By size, a button could
 * move away under the pointer.
 */
function inOrder(a: IOwner, b: IOwner): number {
  return a.rank - b.rank || compare(a.name.text, b.name.text) || compare(a.origin, b.origin) || compare(a.key, b.key);
}

/** A list that folds away. `aside` heads the figures at the right. */
function Section(props: React.PropsWithChildren<{ title: string; aside?: string; open?: boolean }>) {
  return (
    <details className="tfa-section" open={props.open}>
      <summary>
        <h2>{props.title}</h2>
        <span className="tfa-muted">{props.aside}</span>
      </summary>
      <ul>{props.children}</ul>
    </details>
  );
}
