/** What the sidebar's buttons do. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { Dialog, showDialog, showErrorMessage } from '@jupyterlab/apputils';

import { IKernel } from './api';
import { role } from './format';
import { IHolding } from './holdings';
import { Monitor } from './model';

export class Actions {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly monitor: Monitor
  ) {}

  open({ path, type }: IKernel): Promise<void> {
    const command = type === 'console' ? 'console:open' : 'docmanager:open';
    return this.attempt('Could not open it', () => this.app.commands.execute(command, { path }));
  }

  async stop({ process, owner }: IHolding): Promise<void> {
    const loss =
      process.role === 'kept'
        ? 'Values that it has not handed back are lost.'
        : 'Its unfinished work is lost.';
    const body =
      `${role(process)} (pid ${process.pid}) of ${owner.name} will end. ${loss} ` +
      'The kernel keeps running.';
    if (await confirm(`Stop this ${process.role === 'child' ? 'process' : 'worker'}?`, body, 'Stop')) {
      await this.attempt('Could not stop it', () => this.monitor.api.act('stop', process));
    }
  }

  /** Nothing is lost, so there is nothing to confirm. */
  release({ process }: IHolding): Promise<void> {
    return this.attempt('Could not release it', () => this.monitor.api.act('release', process));
  }

  /** Through Jupyter's own routes, which close the sessions too. */
  async shutDown(kernel: IKernel, name: string): Promise<void> {
    const body = `The kernel of ${name} and its workers will end, and all its variables are lost.`;
    if (await confirm('Shut down this kernel?', body, 'Shut Down')) {
      const { sessions, kernels } = this.app.serviceManager;
      await this.attempt('Could not shut it down', async () => {
        await sessions.refreshRunning();
        const session = [...sessions.running()].find(model => model.kernel?.id === kernel.id);
        await (session ? sessions.shutdown(session.id) : kernels.shutdown(kernel.id));
      });
    }
  }

  private async attempt(title: string, action: () => Promise<unknown>): Promise<void> {
    try {
      await action();
    } catch (error) {
      void showErrorMessage(title, (error as Error).message);
    }
    this.monitor.refresh();
  }
}

async function confirm(title: string, body: string, label: string): Promise<boolean> {
  const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label })];
  return (await showDialog({ title, body, buttons, defaultButton: 0 })).button.accept;
}
