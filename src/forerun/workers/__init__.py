from forerun.workers.base import SpecWorkerBase
from forerun.workers.plain import PlainWorker
