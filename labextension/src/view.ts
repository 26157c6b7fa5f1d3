/**
 * What the server sends to be drawn. Every word, figure and colour is decided there, in
 * tfalloc_magic/monitor/server/sidebar.py, from the view model that the widget also uses.
 */

/** Words to show, and what hovering over them tells. */
export interface IText {
  text: string;
  tooltip: string | null;
}

/** One of this server's kernels. The path and the type are its session's. */
export interface IKernel {
  id: string;
  path: string | null;
  type: string | null;
}

/** Names a process. The start time lets the server tell if the pid has been reused. */
export interface IProcess {
  pid: number;
  started: number | null;
}

/** One moment of a chart, in percent. Unknown is null. */
export interface ISample {
  memory: number | null;
  load: number | null;
}

/** A GPU, or the host's memory on a machine that has no GPU. */
export interface IPlace {
  label: string;
  name: IText;
  /** Why the GPU does not answer. */
  error: string | null;
  used: IText;
  total: string | null;
  free: string | null;
  /** The memory that is no process's, if there is enough of it to list. */
  unattributed: string | null;
  /** The bar, from left to right. */
  segments: { kind: string; percent: number; colour: string; tooltip: string }[];
  /** Null for the host. */
  sensors: { load: IText; temperature: IText; power: IText } | null;
  sample: ISample;
}

/** The label of a Stop button, and the words of the dialog that asks for confirmation. */
export interface IStop {
  label: string;
  question: string;
  warning: string;
}

/** What one process holds, has reserved, waits for or will need to resume, in one place. */
export interface IHolding {
  process: IProcess;
  place: string;
  state: 'held' | 'reserved' | 'waiting' | 'suspended';
  label: IText;
  figure: IText;
  details: string;
  /** The mark of a process that holds GPU memory while its kernel runs nothing. */
  idle: string | null;
  /** What a kept worker's release waits for, or what a suspended process uses and will need. */
  note: string | null;
  /** The time until a kept worker is released. */
  countdown: string | null;
  /** Whether it is a kept worker that may be released from here. */
  releasable: boolean;
  /** What to confirm first, if a release would end work. */
  releaseWarning: string | null;
  /** Null if it cannot be stopped from here. */
  stop: IStop | null;
}

/** A notebook, or another program. */
export interface IOwner {
  key: string;
  name: IText;
  /** A notebook's folder, or the user of anything that this server does not run. */
  aside: string | null;
  colour: string;
  /** Null while it only reserves, waits or is suspended. */
  total: IText | null;
  /** Set only for a kernel of this server: nothing else can be opened or stopped. */
  kernel: IKernel | null;
  /** The process that a Suspend button names. Null unless an idle kernel of ours holds memory. */
  suspend: IProcess | null;
  /** Whether it is a lone kernel or program, whose figure would only repeat the total. */
  lone: boolean;
  holdings: IHolding[];
}

/** The answer of the snapshot route, less the fields that are not drawn. */
export interface ISnapshot {
  /** Seconds since the epoch, by the server's clock. */
  time: number;
  driver: string | null;
  cards: unknown[];
  notices: string[];
  view: {
    places: IPlace[];
    owners: IOwner[];
    /** What the status bar says, by kernel id. */
    statuses: Record<string, IText>;
  };
}
