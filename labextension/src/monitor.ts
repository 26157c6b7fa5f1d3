/** Polls the server while someone is looking, and remembers the recent past. */

import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import { Api } from './api';
import { ISample, ISnapshot } from './view';

export interface ITimedSample extends ISample {
  time: number;
}

type Viewer = 'sidebar' | 'status bar';

const HISTORY_SECONDS = 120;
/** With a long refresh interval, the history grows to hold this many samples. */
const MIN_SAMPLES = 30;
/** The status bar alone asks this many times less often. */
const STATUS_BAR_SLOWDOWN = 3;
const MAX_RETRY_MS = 10000;

/** The state that the sidebar and the status bar share. It emits `changed` for them to redraw. */
export class Monitor {
  readonly changed = new Signal<this, void>(this);
  /** Each place's samples, by its label, oldest first. */
  readonly history = new Map<string, ITimedSample[]>();
  snapshot: ISnapshot | null = null;
  /** Why the last request failed. The snapshot is then out of date. */
  problem: string | null = null;
  /** The id of the kernel of the notebook in front. */
  currentKernel: string | null = null;

  private refreshSeconds = 1;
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

  setRefreshSeconds(seconds: number): void {
    this.refreshSeconds = seconds;
    this.refresh();
  }

  /** Notes whether a view is on show. With none, the server is not asked. */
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

  /** Asks now, and from then on at the rate that the views on show need. */
  refresh(): void {
    const slowdown = this.viewers.has('sidebar') ? 1 : STATUS_BAR_SLOWDOWN;
    const interval = 1000 * this.refreshSeconds * slowdown;
    this.poll.frequency = { interval, backoff: true, max: Math.max(interval, MAX_RETRY_MS) };
    void this.poll.refresh();
  }

  private async sample(): Promise<void> {
    try {
      this.record(await this.api.snapshot());
      this.problem = null;
    } catch (error) {
      this.problem = (error as Error).message;
      throw error; // So that the poll backs off.
    } finally {
      this.changed.emit();
    }
  }

  /** Keeps a snapshot as the latest, and adds it to the history. */
  private record(snapshot: ISnapshot): void {
    const { time } = snapshot;
    this.snapshot = snapshot;
    const oldest = time - Math.max(HISTORY_SECONDS, MIN_SAMPLES * this.refreshSeconds);
    for (const { label, sample } of snapshot.view.places) {
      const past = (this.history.get(label) ?? []).filter(s => s.time > oldest && s.time < time);
      // Nothing is known about a pause or an outage, so the chart leaves a gap.
      const last = past[past.length - 1];
      if (last && time - last.time > 10 + 2 * STATUS_BAR_SLOWDOWN * this.refreshSeconds) {
        past.push({ time: (last.time + time) / 2, memory: null, load: null });
      }
      this.history.set(label, [...past, { time, ...sample }]);
    }
  }
}
