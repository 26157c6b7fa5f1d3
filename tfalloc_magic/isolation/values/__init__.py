"""Takes Python objects apart into records, and builds them again. It knows no framework.

Start with records.py. `encoder` makes records and `loader` builds them, with a module of reducers
for each kind of object: arrays, sets, definitions, instances, handles, widgets and modules.

`records`, `plugins`, `payload`, `watchdog`, `modules` and `analysis` import neither NumPy nor
cloudpickle, so that a kernel can use them before its first transfer.
"""
