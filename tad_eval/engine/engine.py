"""The engine's loop: one forward a step, until every response has finished."""

from collections.abc import Generator, Iterator

import torch

from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.memory import MemoryPlanner
from tad_eval.engine.output_processor import OutputProcessor
from tad_eval.engine.request import PartialOutputs, RequestOutputs
from tad_eval.engine.runners.base import ModelRunner
from tad_eval.engine.sampler import Sampler
from tad_eval.engine.scheduler import Scheduler
from tad_eval.engine.sequence import SequenceGroup
from tad_eval.errors import TadError, is_out_of_memory
from tad_eval.models.kernels import enter_inference_mode


class Engine:
    def __init__(
        self,
        groups_by_clip: Iterator[list[SequenceGroup]],
        model_runner: ModelRunner,
        sampler: Sampler,
        output_processor: OutputProcessor,
        memory_planner: MemoryPlanner,
    ) -> None:
        self._model_runner = model_runner
        self._sampler = sampler
        self._output_processor = output_processor
        self._memory_planner = memory_planner
        self._finished_outputs: RequestOutputs = []
        self._input_error: TadError | None = None
        config = model_runner.configure(memory_planner.config)
        self._groups_by_clip = self._defer_input_error(groups_by_clip)
        self.scheduler = Scheduler(self._groups_by_clip, config, model_runner.create_kv_cache())

    def generate_responses(self) -> Iterator[RequestOutputs]:
        """Yield the responses that have finished, once a step."""
        try:
            while self.scheduler.has_unfinished_groups():
                has_run_out_of_memory = False
                try:
                    yield from self._run_step()
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    has_run_out_of_memory = True
                # Outside the handler, the traceback no longer keeps the step's tensors alive.
                self._adjust_memory(has_run_out_of_memory)
            yield self._pop_finished_outputs()
        finally:
            self._groups_by_clip.close()  # ends the processes that load clips
            self._reset_kv_cache(SchedulerConfig())
            torch.cuda.empty_cache()
        if self._input_error:
            raise self._input_error

    def get_partial_outputs(self) -> PartialOutputs:
        """Return the tokens of the unfinished responses."""
        groups = (group for group in (*self.scheduler.running, *self.scheduler.waiting) if group.output_token_ids)
        return {
            (group.request, method): group.output_token_ids
            for group in groups
            if not group.dependents
            for method in group.methods
        }

    def _run_step(self) -> Iterator[RequestOutputs]:
        batch = self.scheduler.schedule_batch()
        with enter_inference_mode():
            model_output = self._model_runner.execute_batch(batch)
            ready_groups = self.scheduler.record_model_output(model_output)
            max_logit_rows = self._memory_planner.config.max_logit_rows
            sampler_outputs = self._sampler.sample_tokens(self._model_runner, ready_groups, max_logit_rows)
        # While the device computes: hand over the previous step's responses, and prepare the next batch.
        yield self._pop_finished_outputs()
        self.scheduler.admit_groups()
        outputs = self._output_processor.process_outputs(sampler_outputs)  # waits for the device
        self._finished_outputs += outputs.finished
        self.scheduler.update_from_outputs(outputs.children_by_group)

    def _adjust_memory(self, has_run_out_of_memory: bool) -> None:
        """Replace the KV cache if the last step calls for a smaller or a larger one."""
        if has_run_out_of_memory:
            self._reset_kv_cache(SchedulerConfig())  # so that the planner sees the pool's memory as free
            self._memory_planner.shrink_config()
        elif self.scheduler.required_slot_count is not None:
            self._memory_planner.require_slots(self.scheduler.required_slot_count)
        elif not self._memory_planner.try_grow_config():
            return
        self._reset_kv_cache(self._memory_planner.config)

    def _reset_kv_cache(self, config: SchedulerConfig) -> None:
        config = self._model_runner.configure(config)
        self.scheduler.reset_kv_cache(config, self._model_runner.create_kv_cache())

    def _defer_input_error(
        self, groups_by_clip: Iterator[list[SequenceGroup]]
    ) -> Generator[list[SequenceGroup], None, None]:
        """End the input at an unreadable clip, so that the responses before it still finish and are stored."""
        try:
            yield from groups_by_clip
        except TadError as error:
            self._input_error = error

    def _pop_finished_outputs(self) -> RequestOutputs:
        finished_outputs = self._finished_outputs
        self._finished_outputs = []
        return finished_outputs
