/** The status bar item: what the notebook in front holds. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { ISessionContext, ReactWidget } from '@jupyterlab/apputils';
import { Message } from '@lumino/messaging';
import { Widget } from '@lumino/widgets';
import * as React from 'react';

import { NA, role, size } from './format';
import { NOTEWORTHY } from './holdings';
import { gpuIcon } from './icons';
import { Monitor } from './model';

export class StatusItem extends ReactWidget {
  constructor(
    private readonly monitor: Monitor,
    private readonly onClick: () => void
  ) {
    super();
    this.addClass('tfa-status');
    monitor.changed.connect(() => {
      this.watch();
      this.update();
    }, this);
  }

  override processMessage(message: Message): void {
    super.processMessage(message);
    if (/^after-(show|hide|attach|detach)$/.test(message.type)) {
      this.watch();
    }
  }

  private watch(): void {
    this.monitor.setWatching('status bar', this.isVisible && this.monitor.currentKernel !== null);
  }

  render(): JSX.Element | null {
    if (this.monitor.currentKernel === null) {
      return null;
    }
    const [text, title] = this.describe();
    return (
      <button className="jp-StatusBar-TextItem" title={title} onClick={this.onClick}>
        <gpuIcon.react tag="span" width="16px" height="16px" />
        {text}
      </button>
    );
  }

  private describe(): [text: string, title: string] {
    const { holdings, problem, currentKernel } = this.monitor;
    if (problem || !holdings) {
      return [`GPU: ${NA}`, problem ?? 'Loading…'];
    }
    const { cards, kernels, notices } = holdings.snapshot;
    if (!kernels.some(kernel => kernel.id === currentKernel)) {
      return [`GPU: ${NA}`, 'This kernel is starting, or runs on another machine.'];
    }
    const owner = holdings.owners.find(owner => owner.kernel?.id === currentKernel);
    const held = owner?.holdings.filter(holding => holding.state === 'held') ?? [];
    const lines = held.map(h => `${role(h.process)}: ${size(h.memory)} on ${h.place}`);
    const figure = size(owner ? owner.memory : 0);
    if (!cards.length) {
      return [`Host: ${figure}`, [...lines, ...notices].join('\n')];
    }
    if (!held.length && owner?.holdings.some(holding => holding.state === 'waiting')) {
      return ['GPU: waiting', 'This notebook is waiting for its share to become free.'];
    }
    // In a container the driver may give the host's pids, or none. Then absence proves nothing.
    const named = cards.some(card => card.processes.some(process => process.started !== null));
    if (!named && cards.some(card => (card.used ?? 0) >= NOTEWORTHY)) {
      return [`GPU: ${NA}`, 'The driver names no process that can be seen from here.'];
    }
    return [`GPU: ${figure}`, lines.join('\n') || 'No process of this notebook is listed on a GPU.'];
  }
}

/** Keeps the monitor told of the kernel behind the notebook or console in front. */
export function followCurrentKernel(shell: JupyterFrontEnd.IShell, monitor: Monitor): void {
  let context: ISessionContext | undefined;
  const report = () => monitor.setCurrentKernel(context?.session?.kernel?.id ?? null);
  const follow = () => {
    context?.kernelChanged.disconnect(report);
    const widget = shell.currentWidget as (Widget & { sessionContext?: ISessionContext }) | null;
    context = widget?.sessionContext;
    context?.kernelChanged.connect(report);
    report();
  };
  shell.currentChanged?.connect(follow);
  follow();
}
