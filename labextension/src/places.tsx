/** Draws a GPU, or the host's memory: one line with its room, which opens to show the rest. */

import * as React from 'react';

import { ITimedSample } from './monitor';
import { Bar, Fold } from './parts';
import { IPlace, ISample } from './view';

export function Place({ place, samples }: { place: IPlace; samples: ITimedSample[] }): JSX.Element {
  const summary = (
    <div className="tfa-line">
      <span className="tfa-label">{place.label}</span>
      <Bar segments={place.segments} />
      <span className="tfa-room">{place.room}</span>
    </div>
  );
  return (
    <li className="tfa-place" aria-label={place.label}>
      <Fold summary={summary}>
        {place.details.map((line, index) => (
          <p key={index}>{line}</p>
        ))}
        <History samples={samples} />
      </Fold>
      {place.error && <p className="tfa-is-lost tfa-indented">{place.error}</p>}
    </li>
  );
}

/** The chart of the samples that this tab has seen: memory as an area, and load as a line. */
function History({ samples }: { samples: ITimedSample[] }): JSX.Element {
  const start = samples[0]?.time ?? 0;
  const span = (samples[samples.length - 1]?.time ?? 0) - start;

  /** Returns the stretches between unknown values, as points. */
  function runs(field: keyof ISample): [x: string, y: string][][] {
    const found: [string, string][][] = [[]];
    for (const { time, [field]: value } of span ? samples : []) {
      if (value === null) {
        found.push([]);
      } else {
        const x = (100 * (time - start)) / span;
        found[found.length - 1]?.push([x.toFixed(2), (100 - value).toFixed(1)]);
      }
    }
    return found.filter(run => run.length > 1);
  }

  const area = runs('memory').map(run => `M${run[0]?.[0]},100L${run.join('L')}V100Z`);
  const line = runs('load').map(run => `M${run.join('L')}`);
  const period = span < 60 ? `${Math.round(span)} s` : `${Math.floor(span / 60)} min`;
  return (
    <svg className="tfa-history" viewBox="0 -3 100 103" preserveAspectRatio="none" role="img">
      <title>{`Memory (area) and load (line) in the last ${period}`}</title>
      <path className="tfa-area" d={area.join('')} />
      <path className="tfa-load" d={line.join('')} />
    </svg>
  );
}
