"""A wrong drafter's cell changes no token, so the spare cells are checked by themselves."""

import torch

from forerun.host import Phase, RequestTable, Work, WorkerNeeds, plan_step
from forerun.integrations.sglang.cache import Pools


def test_what_a_drafter_keeps_past_a_prompt_moves_to_the_cells_that_sglang_then_allocates():
    requests = RequestTable(WorkerNeeds(lookahead_cells=2), 2, 32, 10, "cpu")
    pools = Pools(num_slots=2, lookahead=2)
    pools.drafter[0] = torch.zeros(1, 1, 1)
    pools.allocate({}, num_cells=64)
    pool, sglangs, rows = pools.drafter[0], torch.arange(64).view(2, 32), torch.tensor([1, 0])

    def table(*work):
        return pools.table(plan_step(requests, work), sglangs, rows)

    prefill = table(Work(0, Phase.LAST_CHUNK, 0, 3), Work(1, Phase.LAST_CHUNK, 2, 3))
    assert prefill[0, :5].tolist() == [32, 33, 34, 64, 65]
    assert prefill[1, :7].tolist() == [0, 1, 2, 3, 4, 66, 67]
    assert sglangs.flatten().tolist() == list(range(64))

    pool[64:, 0, 0] = torch.tensor([1.0, 2, 3, 4])
    decode = table(Work(0, Phase.DECODE, 3, 1), Work(1, Phase.DECODE, 5, 1))
    assert decode.equal(sglangs[rows, :16])
    assert pool[[35, 36, 5, 6], 0, 0].tolist() == [1, 2, 3, 4]

    table(Work(0, Phase.DECODE, 9, 1), Work(1, Phase.DECODE, 9, 1))
    assert pool[:64].count_nonzero() == 4
