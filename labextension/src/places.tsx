/** Draws a GPU, or the host's memory: its bar, its history and its sensors. */

import * as React from 'react';

import { ITimedSample } from './monitor';
import { Text } from './text';
import { IPlace, ISample } from './view';

export function Place({ place, samples }: { place: IPlace; samples: ITimedSample[] }): JSX.Element {
  const { name, used, total, free, sensors } = place;
  return (
    <li className="tfa-place" aria-label={place.label}>
      <div className="tfa-line" title={name.tooltip ?? undefined}>
        <span className="tfa-badge">{place.label}</span>
        <span className="tfa-grow tfa-clip">{name.text}</span>
      </div>
      {place.error ? (
        <p className="tfa-error">{place.error}</p>
      ) : (
        <>
          <div className="tfa-line tfa-wrap" title={used.tooltip ?? undefined}>
            <span className="tfa-used">{used.text}</span>
            <span className="tfa-grow tfa-muted">{total && `of ${total}`}</span>
            {free && <span className="tfa-muted">{free} free</span>}
          </div>
          <Bar place={place} />
          <History samples={samples} />
          {sensors && (
            <div className="tfa-line tfa-muted tfa-sensors">
              <Text className="tfa-grow" of={sensors.load}>
                <span className="tfa-key" />
              </Text>
              <Text of={sensors.temperature} />
              <Text of={sensors.power} />
            </div>
          )}
        </>
      )}
    </li>
  );
}

/** The bar that divides the memory among its holders. */
function Bar({ place: { used, total, segments } }: { place: IPlace }): JSX.Element {
  return (
    <div className="tfa-bar" role="img" aria-label={`${used.text} of ${total ?? 'n/a'} in use`}>
      {segments.map(({ kind, percent, colour, tooltip }, index) => (
        <span
          key={index}
          className={`tfa-${kind}`}
          style={{ width: `${percent}%`, color: colour }}
          title={tooltip}
        />
      ))}
    </div>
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
