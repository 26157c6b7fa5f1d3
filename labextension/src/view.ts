/**
 * What the server sends to be drawn. Every word, figure and colour is decided there, in
 * tfalloc_magic/monitor/server/sidebar.py, from the view model that the widget also uses.
 */

/** Words to show, and what hovering over them tells. */
export interface IText {
  text: string;
  tooltip: string | null;
}

/** A notebook or console that uses a kernel. */
export interface ISession {
  name: string;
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
  /** What that memory is called. */
  remainder: string;
  /** The bar, from left to right. */
  segments: { kind: string; percent: number; colour: string; tooltip: string }[];
  /** Null for the host. */
  sensors: { load: IText; temperature: IText; power: IText } | null;
  sample: ISample;
}

/** An action on a process, in the sidebar or in a dialog. */
export interface IButton {
  /** The name of its route, except for `shutdown`, which is Jupyter's own. */
  action: string;
  process: IProcess;
  text: string;
  tooltip: string;
  /** What to show while it is under way. */
  progress: string;
}

/** What an action would end. The last choice is that action, and any others are gentler. */
export interface IDialog {
  title: string;
  paragraphs: { text: string; items: string[] }[];
  choices: IButton[];
}

/** What one process holds, has reserved, waits for or will need to resume, on all of its GPUs. */
export interface IHolding {
  process: IProcess;
  state: 'held' | 'reserved' | 'waiting' | 'suspended' | 'slurm';
  label: IText;
  figure: IText;
  details: IText;
  /** The mark of a process that holds or reserves GPU memory and does nothing. */
  idle: IText | null;
  /** What else there is to say, such as what a kept worker's release waits for. */
  note: string | null;
  /** Whether the note says that it is over its share, and so is a warning. */
  overShare: boolean;
  /** The time until a kept worker is released. */
  countdown: string | null;
  buttons: IButton[];
}

/** A notebook, or another program. */
export interface IOwner {
  key: string;
  name: IText;
  /** A notebook's folder, or the part of it that tells the notebook from its namesakes. */
  folder: string;
  /** The user of anything that this server does not run. */
  user: string | null;
  colour: string;
  /** Null while it only reserves, waits or is suspended. */
  total: IText | null;
  /** Set only for a kernel of this server. */
  kernel: { id: string } | null;
  /** All that use that kernel. The first gives it its name. */
  sessions: ISession[];
  buttons: IButton[];
  /** Whether it is a lone kernel or program, whose figure would only repeat the total. */
  lone: boolean;
  holdings: IHolding[];
}

/** What one user has on all GPUs together. */
export interface IUser {
  name: string;
  total: string;
  details: string;
  idle: IText | null;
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
    users: IUser[];
    /** What the status bar says, by kernel id. */
    statuses: Record<string, IText>;
  };
}
