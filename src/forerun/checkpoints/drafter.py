from forerun.workers import PlainWorker, SpecWorkerBase
def load_speculation(target, config, max_seq_len):
    return (config or PlainWorker()), None
