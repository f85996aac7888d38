import pytest

import raystorm as rs
from raystorm.testing import Simulation


@pytest.mark.parametrize("batch_rows", [1, 9])
def test_a_rerun_skips_no_row_that_a_bolt_raised_on(tmp_path, batch_rows):
    def run(poison):
        def handle(row):
            if row.n == poison:
                raise ValueError("the fifth")
            handled.append(row.n)

        topology = rs.Topology("t")
        topology.spout(rs.SpaceStream("in", space=space, follow=False), batch_rows=batch_rows).bolt(
            handle
        )
        with Simulation(topology, space=space, raise_errors=False) as simulation:
            simulation.drain()

    handled = []
    with rs.Space(tmp_path) as space:
        space.stream("in", {"n": int}).write(range(1, 10))
        with pytest.raises(rs.TopologyError, match="the fifth"):
            run(poison=5)
        run(poison=None)
    assert set(handled) == set(range(1, 10))
