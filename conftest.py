import wqljax as wq

# Two on any machine, so that every sweep in the tests is split across devices.
wq.use_cpu_devices(2)
