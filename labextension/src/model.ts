/** Polls the server while someone is looking, and remembers the recent past. */

import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import { Api } from './api';
import { IHoldings, arrange } from './holdings';

export interface ISample {
  time: number;
  /** Percentages. */
  memory: number | null;
  load: number | null;
}

type Viewer = 'sidebar' | 'status bar';

const HISTORY_SECONDS = 120;
const MIN_SAMPLES = 30;
const STATUS_BAR_SLOWDOWN = 3;
const MAX_RETRY_MS = 10000;

export class Monitor {
  readonly changed = new Signal<this, void>(this);
  readonly history = new Map<string, ISample[]>();
  holdings: IHoldings | null = null;
  /** Why the last request failed. The holdings are then out of date. */
  problem: string | null = null;
  /** The id of the kernel of the notebook in front. */
  currentKernel: string | null = null;

  private seconds = 1;
  private readonly viewers = new Set<Viewer>();
  private readonly poll = new Poll({
    auto: false,
    name: 'tfalloc-magic:snapshot',
    factory: () => this.sample(),
    standby: () => !this.viewers.size || document.hidden
  });

  constructor(readonly api: Api) {
    document.addEventListener('visibilitychange', () => this.refresh());
  }

  setInterval(seconds: number): void {
    this.seconds = seconds;
    this.refresh();
  }

  setWatching(viewer: Viewer, watching: boolean): void {
    if (watching !== this.viewers.has(viewer)) {
      this.viewers[watching ? 'add' : 'delete'](viewer);
      this.refresh();
    }
  }

  setCurrentKernel(id: string | null): void {
    this.currentKernel = id;
    this.changed.emit();
  }

  refresh(): void {
    const slowdown = this.viewers.has('sidebar') ? 1 : STATUS_BAR_SLOWDOWN;
    const interval = 1000 * this.seconds * slowdown;
    this.poll.frequency = { interval, backoff: true, max: Math.max(interval, MAX_RETRY_MS) };
    void this.poll.refresh();
  }

  private async sample(): Promise<void> {
    try {
      this.record(arrange(await this.api.snapshot()));
      this.problem = null;
    } catch (error) {
      this.problem = (error as Error).message;
      throw error; // So that the poll backs off.
    } finally {
      this.changed.emit();
    }
  }

  private record(holdings: IHoldings): void {
    const { time } = holdings.snapshot;
    this.holdings = holdings;
    const oldest = time - Math.max(HISTORY_SECONDS, MIN_SAMPLES * this.seconds);
    for (const { label, used, total, card } of holdings.places) {
      const past = (this.history.get(label) ?? []).filter(s => s.time > oldest && s.time < time);
      const memory = used === null || !total ? null : (100 * used) / total;
      // Nothing is known about a pause or an outage, so the chart leaves a gap.
      const last = past[past.length - 1];
      if (last && time - last.time > 10 + 2 * STATUS_BAR_SLOWDOWN * this.seconds) {
        past.push({ time: (last.time + time) / 2, memory: null, load: null });
      }
      this.history.set(label, [...past, { time, memory, load: card?.utilization ?? null }]);
    }
  }
}
