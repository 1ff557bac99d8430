import pytest

from distcollect.launch import squeue
from distcollect.launch.base import Job, State, Status
from tests.launch.fake_slurm import queue_line

PARTITIONS = """\
PartitionName=short QoS=N/A MaxNodes=UNLIMITED MaxTime=00:30:00 MinNodes=0
PartitionName=long QoS=N/A MaxNodes=UNLIMITED MaxTime=10:00:00 MinNodes=0
PartitionName=wide QoS=wide MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=2"""


def statuses(fake_slurm, lines):
    fake_slurm.prints("squeue", "\n".join(lines))
    found = squeue.statuses([Job(line.partition("|")[0], None) for line in lines])
    return list(found.values())


def states_by_reason(fake_slurm, reasons, **columns):
    lines = [queue_line(f"7_{i}", "PENDING", reason, **columns) for i, reason in enumerate(reasons)]
    return {status.reason: status.state for status in statuses(fake_slurm, lines)}


def test_every_state_of_the_manual(fake_slurm):
    expected = {
        State.RUNNING: "RUNNING SIGNALING RESIZING",
        State.ENDED: "COMPLETED FAILED CANCELLED TIMEOUT OUT_OF_MEMORY DEADLINE",
        State.EVICTED: "PREEMPTED NODE_FAIL BOOT_FAIL SPECIAL_EXIT",
        State.IMPOSSIBLE: "RESV_DEL_HOLD",
        State.PENDING: "PENDING CONFIGURING COMPLETING STAGE_OUT EXPEDITING REQUEUED REQUEUE_HOLD REQUEUE_FED REVOKED "
        "SUSPENDED STOPPED POWER_UP_NODE SOMETHING_NEW",
    }
    for state, names in expected.items():
        found = statuses(fake_slurm, [queue_line(i, name) for i, name in enumerate(names.split())])
        assert [status.state for status in found] == [state] * len(names.split())


def test_reasons_that_waiting_cannot_cure(fake_slurm):
    reasons = """AccountNotAllowed AssocGrpBillingMinutes AssocGrpCPUMinutesLimit AssocGrpGRESMinutes AssocGrpWallLimit
        AssocMaxCpuMinutesPerJobLimit AssocMaxCpuPerNode AssocMaxGRESPerJob AssocMaxMemPerNode AssocMaxNodePerJobLimit
        AssocMaxWallDurationPerJobLimit BadConstraints DeadLine DependencyNeverSatisfied InvalidQOS MaxMemPerLimit
        PartitionConfig PartitionTimeLimit QOSGrpCPUMinutesLimit QOSGrpMemoryMinutes QOSMaxCpuPerJobLimit
        QOSMaxCpuPerNode QOSMaxGRESPerNode QOSMaxMemoryPerJob QOSMaxWallDurationPerJobLimit QOSMinCpuNotSatisfied
        QOSMinGRES QOSMinMemory QOSNotAllowed ReservationDeleted ReservationInvalid""".split()  # noqa: SIM905
    reasons += ["Job's QOS not permitted to use this partition (main allows a not b)"]
    assert states_by_reason(fake_slurm, reasons) == dict.fromkeys(reasons, State.IMPOSSIBLE)


def test_reasons_that_pass(fake_slurm):
    reasons = """AssocGrpCPURunMinutesLimit AssocGrpCpuLimit AssocGrpGRESRunMinutes AssocGrpJobsLimit AssocMaxJobsLimit
        AssocMaxSubmitJobLimit BeginTime Cleaning Constraints Dependency JobArrayTaskLimit JobHeldAdmin JobHeldUser
        Licenses MaxCpuPerAccount MaxCpuRunMinsPerUser MaxNodePerAccount PartitionDown PartitionInactive Priority
        QOSGrpCpuLimit QOSGrpNodeRunMinutes QOSMaxCpuPerUserLimit QOSMaxJobsPerUserLimit QOSMaxNodePerUserLimit
        MaxPoweredUpNodes MpiPortsBusy QOSUsageThreshold Reservation Resources SchedDefer""".split()  # noqa: SIM905
    reasons += ["ReqNodeNotAvail, UnavailableNodes:a|b"]
    assert states_by_reason(fake_slurm, reasons) == dict.fromkeys(reasons, State.PENDING)


def test_a_job_that_is_held_after_a_fault_is_evicted(fake_slurm):
    reasons = ["launch failed requeued held", "job_requeued_in_held_state", "JobHoldMaxRequeue"]
    reasons += ["launch failure limit exceeded requeued held", "user env retrieval failed requeued held"]
    assert states_by_reason(fake_slurm, reasons) == dict.fromkeys(reasons, State.EVICTED)


@pytest.mark.parametrize(
    ("reason", "columns", "state"),
    [
        ("PartitionTimeLimit", {"partitions": "long,short"}, State.PENDING),
        ("PartitionTimeLimit", {"partitions": "long,short", "left": "2-00:00:00"}, State.IMPOSSIBLE),
        ("PartitionTimeLimit", {"partitions": "long,short", "left": "UNLIMITED"}, State.IMPOSSIBLE),
        ("PartitionTimeLimit", {"partitions": "short,unknown"}, State.PENDING),
        ("PartitionConfig", {"partitions": "long,short"}, State.PENDING),
        ("PartitionNodeLimit", {"partitions": "long"}, State.PENDING),
        ("PartitionNodeLimit", {"partitions": "wide"}, State.IMPOSSIBLE),
        ("QOSMinCpuNotSatisfied", {"partitions": "long,short"}, State.IMPOSSIBLE),
        ("QOSMinCpuNotSatisfied", {"partitions": "long,wide"}, State.PENDING),
        ("QOSMinCpuNotSatisfied", {"partitions": "long", "qos": "big,normal"}, State.PENDING),
        ("DependencyNeverSatisfied", {"partitions": "long,wide"}, State.IMPOSSIBLE),
    ],
)
def test_a_job_waits_while_one_of_its_choices_may_take_it(fake_slurm, reason, columns, state):
    fake_slurm.prints("scontrol", PARTITIONS)
    assert states_by_reason(fake_slurm, [reason], **columns) == {reason: state}


@pytest.mark.parametrize(("enforced", "state"), [("none", State.PENDING), ("associations,limits", State.IMPOSSIBLE)])
def test_an_invalid_account_matters_only_where_accounts_are_enforced(fake_slurm, enforced, state):
    fake_slurm.prints("scontrol", f"AccountingStorageEnforce = {enforced}")
    assert states_by_reason(fake_slurm, ["InvalidAccount"]) == {"InvalidAccount": state}


def test_a_status_has_the_host_the_time_left_and_only_a_reason_worth_telling(fake_slurm):
    lines = [
        queue_line(1, "RUNNING", host="a", left="1-02:03:04"),
        queue_line(2, "RUNNING", host="b", left="UNLIMITED"),
        queue_line(3, "PENDING"),
        queue_line(4, "COMPLETING", "NonZeroExitCode", host="c"),
        queue_line(5, "FAILED", "NonZeroExitCode", host="c"),
    ]
    assert statuses(fake_slurm, lines) == [
        Status(State.RUNNING, host="a", seconds_left=93784),
        Status(State.RUNNING, host="b"),
        Status(State.PENDING),
        Status(State.PENDING, host="c"),
        Status(State.ENDED, reason="FAILED, NonZeroExitCode", host="c"),
    ]


def test_one_query_fetches_only_this_users_jobs(fake_slurm):
    fake_slurm.prints("squeue", queue_line("7_0", "RUNNING"))
    found = squeue.statuses([Job(id, None) for id in ("7_0", "7_1", "9")])
    assert [status.state for status in found.values()] == [State.RUNNING, State.ENDED, State.ENDED]
    [call] = fake_slurm.calls("squeue")
    assert "--me" in call and "--jobs=7,9" in call


def test_a_forgotten_job_has_ended_but_silence_says_nothing(fake_slurm):
    fake_slurm.fails("squeue", "slurm_load_jobs error: Invalid job id specified")
    assert squeue.statuses([Job("7", None)])["7"].state is State.ENDED
    fake_slurm.fails("squeue", "slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
    assert squeue.statuses([Job("7", None)]) == {}
