import sys

import pytest
from recordings import run_job


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_tree_keeps_the_cpu_time_of_an_orphan_that_has_ended(tmp_path):
    done = run_job(
        tmp_path,
        """
        from gpucast.recorder.counters import ProcessTree

        tree = ProcessTree(os.getpid())
        (burnt, say_burnt), (release, do_release) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            if not os.fork():
                burn(0.3), os.write(say_burnt, b"x")
            os.read(release, 1), os._exit(0)
        os.read(burnt, 1)
        before = tree.usage()["cpu_s"] - time.process_time()
        os.write(do_release, b"xx"), os.waitpid(child, 0), os.close(say_burnt)
        os.read(burnt, 1), tree.usage()  # the pipe ends when the orphan does
        print(before, tree.usage()["cpu_s"] - time.process_time())
        """,
    )
    before, after = map(float, done.stdout.split())
    assert before >= 0.29
    assert before - 0.04 < after < before + 0.29  # neither lost nor counted twice
