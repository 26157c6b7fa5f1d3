/** Does what the sidebar's buttons ask for. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { showErrorMessage } from '@jupyterlab/apputils';

import { choose } from './dialog';
import { Monitor } from './monitor';
import { IButton, IOwner, ISession } from './view';

/** How far a click has come, and the words for that. */
export interface IProgress {
  state: 'under-way' | 'done' | 'refused';
  text: string;
  action: string;
}

const DONE_SHOWN_MS = 10000;
/** The actions that can lose nothing, so that the server need not be asked first. */
const HARMLESS = ['trim', 'suspend', 'resume', 'give-up'];
/** The actions that stay on offer while another is under way, since that one may be stuck. */
const FORCEFUL = ['interrupt', 'stop', 'shutdown'];

export class Actions {
  /** The clicks that are still on show, by the owner's key. */
  readonly progress = new Map<string, IProgress>();

  /** Each owner's latest click. An earlier one that it has overtaken says nothing more. */
  private readonly latest = new Map<string, object>();

  constructor(
    private readonly app: JupyterFrontEnd,
    readonly monitor: Monitor
  ) {}

  /** Opens a notebook or a console. */
  async open({ path, type }: ISession): Promise<void> {
    try {
      await this.app.commands.execute(type === 'console' ? 'console:open' : 'docmanager:open', { path });
    } catch (error) {
      const { message, response } = error as Error & { response?: Response };
      const gone = `${path} has been moved or deleted. Its kernel is still running.`;
      void showErrorMessage('Could not open it', response?.status === 404 ? gone : message);
    }
  }

  /**
   * Carries out a button's action, or the gentler one that the user picks in its dialog. The
   * outcome can come a minute later, while the user is typing, so it is shown in the sidebar.
   */
  async press(owner: IOwner, button: IButton): Promise<void> {
    const click = {};
    this.latest.set(owner.key, click);
    const isLatest = () => this.latest.get(owner.key) === click;
    const show = (state: IProgress['state'], text: string | null) =>
      isLatest() && this.show(owner.key, text ? { state, text, action: button.action } : null);
    try {
      if (!HARMLESS.includes(button.action)) {
        show('under-way', 'Checking what that would end…');
        const dialog = await this.monitor.api.preview(button);
        show('done', null);
        const chosen = isLatest() && (dialog ? await choose(dialog) : button);
        if (!chosen) {
          return;
        }
        // A release that is chosen in place of a stop has losses of its own to confirm.
        if (chosen.action === 'release' && button.action !== 'release') {
          return this.press(owner, chosen);
        }
        button = chosen;
      }
      show('under-way', button.progress);
      show('done', await (button.action === 'shutdown' ? this.shutDown(owner) : this.monitor.api.act(button)));
      setTimeout(() => show('done', null), DONE_SHOWN_MS);
    } catch (error) {
      show('refused', (error as Error).message);
    }
    this.monitor.refresh();
  }

  /** Returns whether a button must wait for the click that is under way. */
  waits(owner: string, { action }: IButton): boolean {
    const progress = this.progress.get(owner);
    return progress?.state === 'under-way' && (progress.action === action || !FORCEFUL.includes(action));
  }

  /** Shows how a click stands, or with null no longer. */
  show(owner: string, progress: IProgress | null): void {
    void (progress ? this.progress.set(owner, progress) : this.progress.delete(owner));
    this.monitor.changed.emit();
  }

  /** Shuts a kernel down through a session, so that an open notebook learns of it at once. */
  private async shutDown({ kernel }: IOwner): Promise<null> {
    const { sessions, kernels } = this.app.serviceManager;
    await sessions.refreshRunning();
    const session = [...sessions.running()].find(model => model.kernel?.id === kernel!.id);
    await (session ? sessions.shutdown(session.id) : kernels.shutdown(kernel!.id));
    return null;
  }
}
