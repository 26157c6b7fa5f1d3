/** The icon that JupyterLab does not have. Its classes give it the theme's colours. */

import { LabIcon } from '@jupyterlab/ui-components';

export const gpuIcon = new LabIcon({
  name: 'tfalloc-magic:gpu',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3 jp-icon-selectable" fill="#616161" fill-rule="evenodd" d="' +
    'M1 3h3v2h17a2 2 0 0 1 2 2v9a2 2 0 0 1-2 2h-4v2.5H8V18H4v3H2V5H1zM4 7v9h17V7z' +
    'M16 8a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7zm0 2.2a1.3 1.3 0 1 1 0 2.6 1.3 1.3 0 0 1 0-2.6z' +
    'M6 9h5v1.8H6zm0 3.2h5V14H6z"/></svg>'
});
