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

/** A stretch of a bar. */
export interface ISegment {
  kind: string;
  percent: number;
  colour: string;
  tooltip: string;
}

/** A GPU, or the host's memory on a machine that has no GPU. */
export interface IPlace {
  label: string;
  /** What is neither used nor reserved. */
  room: string;
  segments: ISegment[];
  /** Why the GPU does not answer. */
  error: string | null;
  details: string[];
  sample: ISample;
}

/** An action on a process, in the sidebar or in a dialog. */
export interface IButton {
  /** The name of its route, except for `shutdown`, which is Jupyter's own. */
  action: string;
  process: IProcess;
  text: string;
  tooltip: string;
  /** What it frees or takes, to stand beside it. */
  effect: string;
  /** What to show while it is under way. */
  progress: string;
}

/** What an action would end. The last choice is that action, and any others are gentler. */
export interface IDialog {
  title: string;
  paragraphs: { text: string; items: string[] }[];
  choices: IButton[];
}

/** A name with its figure, and perhaps more about it: a process, a variable or a user. */
export interface IEntry {
  name: IText;
  figure: string;
  details?: string[];
  buttons?: IButton[];
}

/** A notebook, or another program. */
export interface IOwner {
  key: string;
  name: IText;
  /** Its user, unless this server runs it, and the folders that tell it from its namesakes. */
  origin: string;
  /** Its one state, as a word and as it is shown. */
  state: { kind: string; text: string };
  /** Where it stands in the list. Those of one rank are in the order of their names. */
  rank: number;
  /** What it holds. Null if it is suspended, and so gets only one line. */
  total: string | null;
  /** Its share and its GPUs. */
  where: string;
  segments: ISegment[];
  /** What shows even while the row is closed, such as whom it waits for. */
  alerts: string[];
  /** Set only for a kernel of this server. */
  kernel: { id: string } | null;
  /** All that use that kernel. The first gives it its name. */
  sessions: ISession[];
  /** Whom to ask for its variables, and a text that changes when they may have. */
  variables: { process: IProcess; revision: string } | null;
  buttons: IButton[];
  processes: (IEntry & { key: string })[];
}

/** The answer of the variables route. */
export interface IVariables {
  view: IEntry[];
  /** Why there are none. */
  message: string | null;
}

/** The answer of the snapshot route, less the fields that are not drawn. */
export interface ISnapshot {
  /** Seconds since the epoch, by the server's clock. */
  time: number;
  cards: unknown[];
  view: {
    places: IPlace[];
    owners: IOwner[];
    users: IEntry[];
    /** The memory that is no process's, and why a figure is missing. */
    remarks: string[];
    /** What the status bar says, by kernel id. */
    statuses: Record<string, IText>;
  };
}
