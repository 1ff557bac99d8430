from tests.fakes import Const

net = Const(1.0)
layers = {"last": [net]}
