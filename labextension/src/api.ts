/** Calls the server's routes, which docs/reference.md describes. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

import { IButton, IDialog, IProcess, ISnapshot, IVariables } from './view';

/** Longer than the server waits for the driver, so that its own explanation arrives first. */
const TIMEOUT_MS = 15000;

/** Every method rejects with a sentence for the user. */
export class Api {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  async snapshot(): Promise<ISnapshot> {
    return (await this.request('snapshot', {})).json();
  }

  /** Asks a notebook's kernel which of its variables hold the most GPU memory. */
  async variables(process: IProcess): Promise<IVariables> {
    return (await this.post('variables', process)).json();
  }

  /** Returns the dialog that must come before an action, or null if that would lose nothing. */
  async preview({ action, process }: IButton): Promise<IDialog | null> {
    return (await (await this.post('preview', { action, ...process })).json()).dialog;
  }

  /** Carries out an action, and returns the line to show if there is one. */
  async act({ action, process }: IButton): Promise<string | null> {
    const response = await this.post(action, { ...process, wait: true });
    return response.status === 204 ? null : (await response.json()).message;
  }

  /** Moving a large GPU's memory takes a minute or more, so the server decides when to give up. */
  private post(route: string, body: object): Promise<Response> {
    return this.request(route, { method: 'POST', body: JSON.stringify(body), signal: null });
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
