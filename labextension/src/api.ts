/** Calls the server's routes, which docs/monitor.md describes. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

import { IProcess, ISnapshot } from './view';

/** Longer than the server waits for the driver, so that its own explanation arrives first. */
const TIMEOUT_MS = 15000;

/** Every method rejects with a sentence for the user. */
export class Api {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  async snapshot(): Promise<ISnapshot> {
    const snapshot: ISnapshot = await (await this.request('snapshot', {})).json();
    // After an upgrade, a server that is still running serves the new sidebar with its old routes.
    if (!snapshot.view) {
      throw new Error('The server extension is older than the sidebar. Restart Jupyter.');
    }
    return snapshot;
  }

  /** Stops a process, or releases a kept worker. */
  async act(action: 'stop' | 'release', process: IProcess): Promise<void> {
    await this.request(action, { method: 'POST', body: JSON.stringify(process) });
  }

  /** Suspends the process's kernel, and returns the line to show. */
  async suspend(process: IProcess): Promise<string> {
    // Moving a large GPU's memory takes a minute or more, so the server decides when to give up.
    const init = { method: 'POST', body: JSON.stringify(process), signal: null };
    return (await (await this.request('suspend', init)).json()).message;
  }

  /** Returns a successful response, and turns every failure into an explanation. */
  private async request(route: string, init: RequestInit): Promise<Response> {
    const url = URLExt.join(this.settings.baseUrl, 'tfalloc', route);
    const options = { signal: AbortSignal.timeout(TIMEOUT_MS), ...init };
    const response = await ServerConnection.makeRequest(url, options, this.settings).catch(() => {
      throw new Error('The Jupyter server is not answering.');
    });
    if (response.ok) {
      return response;
    }
    if (response.status === 404) {
      throw new Error(
        'The server extension is not running. Run “jupyter server extension enable ' +
          'tfalloc_magic” where Jupyter is installed, and restart Jupyter.'
      );
    }
    const body = await response.json().catch(() => null);
    if (response.status === 403 && route === 'snapshot') {
      throw new Error('You are signed out, or not allowed to see the GPUs.');
    }
    throw new Error(body?.message || `The Jupyter server answered ${response.status}.`);
  }
}
