/** Does what the sidebar's buttons ask for. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { Dialog, showDialog, showErrorMessage } from '@jupyterlab/apputils';

import { Monitor } from './monitor';
import { IKernel, IProcess, IStop } from './view';

export class Actions {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly monitor: Monitor
  ) {}

  /** Opens the kernel's notebook or console. */
  open({ path, type }: IKernel): Promise<void> {
    const command = type === 'console' ? 'console:open' : 'docmanager:open';
    return this.attempt('Could not open it', () => this.app.commands.execute(command, { path }));
  }

  /** Ends a worker or another child of a kernel, after a confirmation. */
  async stop(process: IProcess, { question, warning }: IStop): Promise<void> {
    if (await confirm(question, warning, 'Stop')) {
      await this.attempt('Could not stop it', () => this.monitor.api.act('stop', process));
    }
  }

  /** Releases a kept worker. Nothing is lost, so there is nothing to confirm. */
  release(process: IProcess): Promise<void> {
    return this.attempt('Could not release it', () => this.monitor.api.act('release', process));
  }

  /** Shuts a kernel down after a confirmation, through its session so that this closes too. */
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

  /** Runs an action, shows its failure under `title`, and refreshes the sidebar. */
  private async attempt(title: string, action: () => Promise<unknown>): Promise<void> {
    try {
      await action();
    } catch (error) {
      void showErrorMessage(title, (error as Error).message);
    }
    this.monitor.refresh();
  }
}

/** Asks the user. Cancel is the default, so a stray Enter destroys nothing. */
async function confirm(title: string, body: string, label: string): Promise<boolean> {
  const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label })];
  return (await showDialog({ title, body, buttons, defaultButton: 0 })).button.accept;
}
