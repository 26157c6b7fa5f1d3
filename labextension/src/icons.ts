/** The icons that JupyterLab does not have. */

import { LabIcon } from '@jupyterlab/ui-components';

/** Makes an icon from an SVG path. JupyterLab's classes give it the theme's colours. */
function icon(name: string, path: string): LabIcon {
  return new LabIcon({
    name: `tfalloc-magic:${name}`,
    svgstr:
      '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
      `<path class="jp-icon3 jp-icon-selectable" fill="#616161" fill-rule="evenodd" d="${path}"/></svg>`
  });
}

export const gpuIcon = icon(
  'gpu',
  'M1 3h3v2h17a2 2 0 0 1 2 2v9a2 2 0 0 1-2 2h-4v2.5H8V18H4v3H2V5H1zM4 7v9h17V7z' +
    'M16 8a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7zm0 2.2a1.3 1.3 0 1 1 0 2.6 1.3 1.3 0 0 1 0-2.6z' +
    'M6 9h5v1.8H6zm0 3.2h5V14H6z'
);

export const pauseIcon = icon('pause', 'M7 5h3.5v14H7zm6.5 0H17v14h-3.5z');

export const powerIcon = icon(
  'power',
  'M11 3h2v10h-2zM7.5 5.9l1.15 1.65a6 6 0 1 0 6.7 0L16.5 5.9a8 8 0 1 1-9 0z'
);
