/** Arranges a snapshot by place (a card, or the host's memory) and by owner. */

import { ICard, IKernel, IProcess, ISnapshot } from './api';
import { MIB, basename, shortCommand } from './format';

/** The widget has the same colours, and hands them out in the same way. */
const PALETTE = ['#2f80ed', '#f2994a', '#1fa97a', '#9b6be0', '#e5608f', '#22b3cf', '#e3b51e', '#b5835a'];
export const GREY = '#8a929e';

/** An idle card shows a few MiB that are no one's. */
export const NOTEWORTHY = 32 * MIB;

export interface IHolding {
  process: IProcess;
  place: string;
  state: 'held' | 'reserved' | 'waiting';
  memory: number | null;
  owner: IOwner;
}

export interface IOwner {
  key: string;
  name: string;
  colour: string;
  /** Its first process, which tells the user and the notebook. */
  process: IProcess;
  /** Set only for a kernel of this server: nothing else can be opened or stopped. */
  kernel: IKernel | undefined;
  holdings: IHolding[];
  /** Null if the driver has no figure for some part. */
  memory: number | null;
}

export interface IPlace {
  label: string;
  name: string;
  used: number | null;
  total: number | null;
  unattributed: number;
  holdings: IHolding[];
  /** Undefined for the host. */
  card: ICard | undefined;
}

export interface IHoldings {
  snapshot: ISnapshot;
  places: IPlace[];
  owners: IOwner[];
}

export function arrange(snapshot: ISnapshot): IHoldings {
  const owners = new Map<string, IOwner>();
  const kernels = new Map(snapshot.kernels.map(kernel => [kernel.pid, kernel]));

  function hold(process: IProcess, place: string, state: IHolding['state'], memory: number | null) {
    // A pid that is not ours to see may equal the pid of a process that is.
    const key = process.started === null ? `?${process.pid}` : `${process.kernel ?? process.pid}`;
    const owner: IOwner = owners.get(key) ?? {
      key,
      name: ownerName(process),
      colour: GREY,
      process,
      kernel: process.kernel === null ? undefined : kernels.get(process.kernel),
      holdings: [],
      memory: 0
    };
    owners.set(key, owner);
    const holding = { process, place, state, memory, owner };
    owner.holdings.push(holding);
    owner.memory = owner.memory === null || memory === null ? null : owner.memory + memory;
    return holding;
  }

  const places = snapshot.cards.map((card): IPlace => {
    const label = `GPU ${card.index}` + (card.mig_index === null ? '' : `:${card.mig_index}`);
    const holdings = [
      ...card.processes.map(process => hold(process, label, 'held', process.memory)),
      ...card.reserved.map(process => hold(process, label, 'reserved', 0)),
      ...card.waiting.map(process => hold(process, label, 'waiting', 0))
    ];
    const { name, used, total } = card;
    return { label, name, used, total, unattributed: card.unattributed ?? 0, holdings, card };
  });
  if (!places.length) {
    const { name, used, total, processes } = snapshot.host;
    const holdings = processes.map(process => hold(process, 'Host', 'held', process.host_memory));
    const named = holdings.reduce((sum, holding) => sum + (holding.memory ?? 0), 0);
    const unattributed = Math.max(0, used - named);
    places.push({ label: 'Host', name, used, total, unattributed, holdings, card: undefined });
  }
  const all = [...owners.values()];
  paint(all);
  // By name and not by size, so that a button does not move away under the pointer.
  all.sort((a, b) => a.name.localeCompare(b.name) || a.key.localeCompare(b.key));
  return { snapshot, places, owners: all };
}

function ownerName(process: IProcess): string {
  if (process.notebook) {
    return basename(process.notebook);
  }
  if (process.started === null) {
    return 'Unknown owner';
  }
  if (process.role === 'kernel') {
    return `Kernel ${process.pid}`;
  }
  return process.kernel ? `Process ${process.kernel}` : shortCommand(process);
}

/** A notebook's colour follows from its kernel's pid, so it rarely changes. */
function paint(owners: IOwner[]): void {
  const taken = new Set<string>();
  const pid = (owner: IOwner) => owner.process.kernel ?? 0;
  for (const owner of owners.filter(pid).sort((a, b) => pid(a) - pid(b))) {
    const start = pid(owner) % PALETTE.length;
    const tries = [...PALETTE.slice(start), ...PALETTE.slice(0, start)];
    owner.colour = tries.find(colour => !taken.has(colour)) ?? tries[0] ?? GREY;
    taken.add(owner.colour);
  }
}

/** Whether it holds GPU memory while its notebook runs nothing. */
export function isIdle({ owner, process, state, place }: IHolding): boolean {
  const working = process.role === 'worker' || process.role === 'task';
  return state === 'held' && place !== 'Host' && !working && owner.kernel?.state === 'idle';
}
