/** Draws the status bar item: what the notebook in front holds. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { ISessionContext, ReactWidget } from '@jupyterlab/apputils';
import { Message } from '@lumino/messaging';
import { Widget } from '@lumino/widgets';
import * as React from 'react';

import { gpuIcon } from './icons';
import { Monitor } from './monitor';
import { IText } from './view';

export class StatusItem extends ReactWidget {
  constructor(
    private readonly monitor: Monitor,
    private readonly onClick: () => void
  ) {
    super();
    this.addClass('tfa-status');
    monitor.changed.connect(() => {
      this.reportVisibility();
      this.update();
    }, this);
  }

  override processMessage(message: Message): void {
    super.processMessage(message);
    if (/^after-(show|hide|attach|detach)$/.test(message.type)) {
      this.reportVisibility();
    }
  }

  /** Tells the monitor whether the item is on show. With no kernel in front it is empty. */
  private reportVisibility(): void {
    this.monitor.setWatching('status bar', this.isVisible && this.monitor.currentKernel !== null);
  }

  render(): JSX.Element | null {
    if (this.monitor.currentKernel === null) {
      return null;
    }
    const { text, tooltip } = this.describe(this.monitor.currentKernel);
    return (
      <button className="jp-StatusBar-TextItem" title={tooltip ?? ''} onClick={this.onClick}>
        <gpuIcon.react tag="span" width="16px" height="16px" />
        {text}
      </button>
    );
  }

  /** Returns the server's words for the kernel in front, or why there are none. */
  private describe(kernel: string): IText {
    const { snapshot, problem } = this.monitor;
    const unknown = (tooltip: string) => ({ text: 'GPU: n/a', tooltip });
    if (problem || !snapshot) {
      return unknown(problem ?? 'Loading…');
    }
    const status = snapshot.view.statuses[kernel];
    return status ?? unknown('This kernel is starting, or runs on another machine.');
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
