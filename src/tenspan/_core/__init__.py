"""The compiled core: dtypes, devices, storage and its stream records, views, DLPack, the driver."""
