/** Does what the sidebar's buttons ask for. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { Dialog, showDialog, showErrorMessage } from '@jupyterlab/apputils';

import { Monitor } from './monitor';
import { IKernel, IProcess, IStop } from './view';

/** How far a click on Suspend has come, and the words for that. */
export interface ISuspension {
  state: 'under-way' | 'done' | 'refused';
  text: string;
}

const DONE_SHOWN_MS = 10000;

export class Actions {
  /** The clicks on Suspend that are still on show, by the owner's key. */
  readonly suspensions = new Map<string, ISuspension>();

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

  /** Releases a kept worker. That needs a confirmation only if it would end work. */
  async release(process: IProcess, warning: string | null): Promise<void> {
    if (!warning || (await confirm('Release this worker?', warning, 'Release'))) {
      await this.attempt('Could not release it', () => this.monitor.api.act('release', process));
    }
  }

  /**
   * Suspends a kernel or its kept worker. The outcome can come a minute later, while the user is
   * typing, so it is shown in the sidebar and not in a dialog.
   */
  async suspend(owner: string, process: IProcess): Promise<void> {
    this.showSuspension(owner, { state: 'under-way', text: 'Suspending…' });
    try {
      const done: ISuspension = { state: 'done', text: await this.monitor.api.suspend(process) };
      this.showSuspension(owner, done);
      setTimeout(() => this.suspensions.get(owner) === done && this.dismiss(owner), DONE_SHOWN_MS);
    } catch (error) {
      this.showSuspension(owner, { state: 'refused', text: (error as Error).message });
    }
    this.monitor.refresh();
  }

  /** Removes the outcome of a click on Suspend. */
  dismiss(owner: string): void {
    this.suspensions.delete(owner);
    this.monitor.changed.emit();
  }

  private showSuspension(owner: string, suspension: ISuspension): void {
    this.suspensions.set(owner, suspension);
    this.monitor.changed.emit();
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
