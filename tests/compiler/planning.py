"""Plans for tests, made without any device."""

from nbflow.compiler.plan import make_plan
from nbflow.compiler.step_graph import StepGraph
from nbflow.compiler.target import Target
from nbflow.compiler.tasks import Launch, walk
from nbflow.ir.traversal import ordered
from nbflow.ops.core.sources import placeholder_op


def plan_of(*fetches, devices=("cpu:0",)):
    feeds = [node.outputs[0] for node in ordered(fetches) if node.op is placeholder_op]
    step = StepGraph(tuple(feeds), fetches, {})
    targets = dict.fromkeys(devices, Target())
    return make_plan(step, {}, lambda node: node.origin.device or devices[0], targets)


def kernels_of(*fetches):
    return [task.kernel for task in walk(plan_of(*fetches).tasks) if isinstance(task, Launch)]
