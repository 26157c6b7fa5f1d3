/** The server's routes. Sizes are bytes, times are seconds since the epoch, unknown is null. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

export interface IProcess {
  pid: number;
  memory: number | null;
  user: string | null;
  command: string | null;
  notebook: string | null;
  started: number | null;
  role: 'kernel' | 'worker' | 'kept' | 'task' | 'template' | 'spare' | 'child' | null;
  kernel: number | null;
  cell: number | null;
  share: number | null;
  release_at: number | null;
  host_memory: number | null;
  unknown: Record<string, string>;
}

export interface ICard {
  index: number;
  mig_index: number | null;
  uuid: string;
  name: string;
  total: number | null;
  used: number | null;
  free: number | null;
  unattributed: number | null;
  utilization: number | null;
  temperature: number | null;
  power: number | null;
  power_limit: number | null;
  processes: IProcess[];
  reserved: IProcess[];
  waiting: IProcess[];
  error: string | null;
  unknown: Record<string, string>;
}

export interface IKernel {
  id: string;
  pid: number;
  state: string | null;
  last_activity: number | null;
  path: string | null;
  type: string | null;
}

export interface ISnapshot {
  time: number;
  driver: string | null;
  cards: ICard[];
  host: { name: string; total: number; used: number; processes: IProcess[] };
  kernels: IKernel[];
  notices: string[];
}

const TIMEOUT_MS = 15000;

export class Api {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  async snapshot(): Promise<ISnapshot> {
    return (await this.request('snapshot', {})).json();
  }

  /** The start time goes with the pid, so that the server can tell if the pid was reused. */
  async act(action: 'stop' | 'release', { pid, started }: IProcess): Promise<void> {
    await this.request(action, { method: 'POST', body: JSON.stringify({ pid, started }) });
  }

  /** Rejects with a sentence for the user. */
  private async request(route: string, init: RequestInit): Promise<Response> {
    const url = URLExt.join(this.settings.baseUrl, 'tfalloc', route);
    const abort = new AbortController();
    const timer = setTimeout(() => abort.abort(), TIMEOUT_MS);
    let response: Response;
    try {
      const options = { ...init, signal: abort.signal };
      response = await ServerConnection.makeRequest(url, options, this.settings);
    } catch {
      throw new Error('The Jupyter server is not answering.');
    } finally {
      clearTimeout(timer);
    }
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
