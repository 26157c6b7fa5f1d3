/** Figures as text, spelt as the widget and the terminal spell them. */

import { IProcess } from './api';

export const NA = 'n/a';
export const MIB = 2 ** 20;
const GIB = 2 ** 30;

export function size(bytes: number | null): string {
  if (bytes === null) {
    return NA;
  }
  return bytes >= GIB ? `${Number((bytes / GIB).toFixed(1))} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

/** `1.5 / 4 GiB`: short enough for a narrow sidebar. */
export function part(bytes: number | null, whole: number): string {
  const [first, second] = [size(bytes), size(whole)];
  return `${first.replace(second.slice(second.indexOf(' ')), '')} / ${second}`;
}

export function duration(seconds: number): string {
  const whole = Math.max(0, Math.round(seconds));
  const steps = [
    [86400, 'd', 3600, 'h'],
    [3600, 'h', 60, 'min'],
    [60, 'min', 1, 's']
  ] as const;
  for (const [step, large, unit, small] of steps) {
    if (whole >= step) {
      const rest = Math.floor((whole % step) / unit);
      return `${Math.floor(whole / step)} ${large}` + (rest ? ` ${rest} ${small}` : '');
    }
  }
  return `${whole} s`;
}

/** Drops the seconds after the first minute, for a figure that should sit still. */
export function roughDuration(seconds: number): string {
  return duration(seconds < 60 ? seconds : seconds - (seconds % 60));
}

export function basename(path: string): string {
  return path.slice(path.lastIndexOf('/') + 1) || path;
}

/** The command without its program's folder. */
export function shortCommand(process: IProcess): string {
  const [program = '', ...words] = (process.command ?? `process ${process.pid}`).split(' ');
  return [basename(program), ...words].join(' ');
}

const ROLES = {
  kernel: 'Kernel',
  worker: 'Worker',
  kept: 'Kept worker',
  task: 'Task',
  template: 'Template',
  spare: 'Spare worker',
  child: 'Subprocess'
};

export function role(process: IProcess): string {
  const name = process.role ? ROLES[process.role] : 'Process';
  return process.cell && !process.release_at ? `${name}, cell ${process.cell}` : name;
}
