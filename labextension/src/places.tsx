/** A card, or the host's memory: its bar, its history and its sensors. */

import * as React from 'react';

import { ICard } from './api';
import { NA, roughDuration, size } from './format';
import { GREY, IPlace } from './holdings';
import { ISample } from './model';

export function Place({ place, samples }: { place: IPlace; samples: ISample[] }): JSX.Element {
  const { card, used, total } = place;
  const free = card ? card.free : (total ?? 0) - (used ?? 0);
  return (
    <li className="tfa-place" aria-label={place.label}>
      <div className="tfa-line" title={[place.name, card?.uuid].join('\n').trim()}>
        <span className="tfa-badge">{place.label}</span>
        <span className="tfa-grow tfa-clip">{place.name}</span>
      </div>
      {card?.error ? (
        <p className="tfa-error">
          {NA}: {card.error}
        </p>
      ) : (
        <>
          <div className="tfa-line tfa-wrap" title={card?.unknown['used']}>
            <span className="tfa-used">{size(used)}</span>
            <span className="tfa-grow tfa-muted">{total !== null && `of ${size(total)}`}</span>
            {free !== null && <span className="tfa-muted">{size(free)} free</span>}
          </div>
          <Bar place={place} />
          <History samples={samples} />
          {card && <Sensors card={card} />}
        </>
      )}
    </li>
  );
}

function Bar({ place }: { place: IPlace }): JSX.Element {
  const { holdings, used, total } = place;
  const segments = holdings.map(({ memory, owner }) => ({
    kind: 'held',
    bytes: memory ?? 0,
    colour: owner.colour,
    name: owner.name
  }));
  const rest = place.card ? 'Unattributed' : 'Other programs';
  segments.push({ kind: 'unattributed', bytes: place.unattributed, colour: GREY, name: rest });
  let room = place.card?.free ?? 0;
  for (const { process, memory, owner, state } of holdings) {
    const unused = state === 'waiting' ? 0 : (process.share ?? 0) - (memory ?? 0);
    const bytes = Math.min(room, Math.max(0, unused));
    segments.push({ kind: 'promised', bytes, colour: owner.colour, name: `Reserved for ${owner.name}` });
    room -= bytes;
  }
  return (
    <div className="tfa-bar" role="img" aria-label={`${size(used)} of ${size(total)} in use`}>
      {segments.map(
        ({ kind, bytes, colour, name }, index) =>
          !!(bytes && total) && (
            <span
              key={index}
              className={`tfa-${kind}`}
              style={{ width: `${(100 * bytes) / total}%`, color: colour }}
              title={`${name}: ${size(bytes)}`}
            />
          )
      )}
    </div>
  );
}

function History({ samples }: { samples: ISample[] }): JSX.Element {
  const start = samples[0]?.time ?? 0;
  const span = (samples[samples.length - 1]?.time ?? 0) - start;

  /** The stretches between unknown values, as points. */
  function runs(field: 'memory' | 'load'): [string, string][][] {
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
  const label = `Memory (area) and load (line) in the last ${roughDuration(span)}`;
  return (
    <svg className="tfa-history" viewBox="0 -3 100 103" preserveAspectRatio="none" role="img">
      <title>{label}</title>
      <path className="tfa-area" d={area.join('')} />
      <path className="tfa-load" d={line.join('')} />
    </svg>
  );
}

function Sensors({ card }: { card: ICard }): JSX.Element {
  const { utilization, temperature, power, power_limit: limit, unknown } = card;
  return (
    <div className="tfa-line tfa-muted tfa-sensors">
      <span className="tfa-grow" title={unknown['utilization']}>
        <span className="tfa-key" />
        load {utilization === null ? NA : `${utilization}%`}
      </span>
      <span title={unknown['temperature'] ?? 'Temperature'}>{temperature ?? NA} °C</span>
      <span title={unknown['power'] ?? (limit ? `Limit: ${Math.round(limit)} W` : 'Power')}>
        {power === null ? NA : Math.round(power)} W
      </span>
    </div>
  );
}
