/** The plugin: one `Monitor` polls the server, and the sidebar and the status bar draw it. */

import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';

import { Actions } from './actions';
import { Api } from './api';
import { Monitor } from './monitor';
import { Sidebar } from './sidebar';
import { StatusItem, followCurrentKernel } from './status';

const PLUGIN = 'tfalloc-magic:plugin';
const SHOW = 'tfalloc-magic:show';

/** Adds the views and the command. Notebook 7 lacks some of the services, so all are optional. */
function activate(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  registry: ISettingRegistry | null,
  statusBar: IStatusBar | null
): void {
  const monitor = new Monitor(new Api(app.serviceManager.serverSettings));
  const sidebar = new Sidebar(monitor, new Actions(app, monitor));
  app.shell.add(sidebar, 'left', { rank: 250 });
  restorer?.add(sidebar, sidebar.id);

  const show = () => {
    app.shell.activateById(sidebar.id);
    // The palette closes after the command, and gives the focus back to where it was before.
    requestAnimationFrame(() => requestAnimationFrame(() => sidebar.activate()));
  };
  app.commands.addCommand(SHOW, { label: 'Show GPU Monitor', execute: show });
  palette?.addItem({ command: SHOW, category: 'GPU' });

  statusBar?.registerStatusItem(PLUGIN, {
    item: new StatusItem(monitor, show),
    align: 'left',
    rank: 3
  });
  void app.restored.then(() => followCurrentKernel(app.shell, monitor));

  registry
    ?.load(PLUGIN)
    .then(settings => {
      const apply = () => monitor.setRefreshSeconds(settings.get('refreshSeconds').composite as number);
      settings.changed.connect(apply);
      apply();
    })
    .catch(error => console.error('The GPU Monitor’s settings did not load.', error));
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN,
  description: 'Shows which notebook holds the GPU memory, and gets it back.',
  autoStart: true,
  optional: [ICommandPalette, ILayoutRestorer, ISettingRegistry, IStatusBar],
  activate
};

export default plugin;
