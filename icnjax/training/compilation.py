"""The compiled programs of a run, and the checks that they fit in memory."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from icnjax import devices, memory
from icnjax.evaluation.batching import make_array_mapper
from icnjax.evaluation.pixel_metrics import make_pixel_counter
from icnjax.training.data_loader import DataLoader
from icnjax.training.step import StepFunctions, TrainInputs, TrainState


class CompiledFunctions:
    """The parallelized step functions, which trainers on different data can share.

    The constructor only traces `init`. That detects an invalid model or setting before any
    training state is allocated or any file is written. Each function compiles on first use.

    Args:
        step_functions: The pure functions to compile.
        seed: The seed that initializes the new head of a pretrained model.
        input_shapes: The result of `DataLoader.get_input_shapes`.

    Attributes:
        pretrained_variables: The initial variables of a pretrained model, otherwise None.
        state_shapes: A `TrainState` of `jax.ShapeDtypeStruct` leaves.
        init: The parallelized `StepFunctions.init`.
        run_steps: The parallelized `StepFunctions.run_steps`.
        refresh: The parallelized `StepFunctions.refresh`.
        compute_logits: Maps variables and any number of images to their logits.
        count_pixels: Maps variables and a segmentation split to its `PixelCounts`.

    Raises:
        TooLargeError: If the training state and the training images do not fit in memory.
    """

    def __init__(self, step_functions: StepFunctions, seed: int, input_shapes: TrainInputs) -> None:
        network = step_functions.network
        self.pretrained_variables = network.load_pretrained_variables(
            seed, input_shapes.images.shape[1:]
        )
        self.init = devices.parallelize(step_functions.init)
        self.run_steps = devices.parallelize(step_functions.run_steps)
        self.refresh = devices.parallelize(step_functions.refresh)
        self.compute_logits = make_array_mapper(network.logits)
        self.count_pixels = make_pixel_counter(network.logits)
        self.state_shapes: TrainState = jax.eval_shape(
            self.init, input_shapes, self.pretrained_variables
        )
        self._is_memory_checked = False
        # A step holds both its input state and its output state.
        memory.check_memory_usage(
            2 * memory.count_tree_bytes(self.state_shapes) + memory.count_tree_bytes(input_shapes),
            "The weights, pools and training images",
            "Choose a smaller model, pool_size or data.image_size.",
        )

    def check_memory_usage(self, state: TrainState, data_loader: DataLoader) -> None:
        """Compile `run_steps` and `refresh`, and check their peak memory usage.

        Calls after the first successful one do nothing.

        Args:
            state: The replicated state that training starts from.
            data_loader: The source of the other arguments of both functions.

        Raises:
            TooLargeError: If either function does not fit in memory.
        """
        if self._is_memory_checked:
            return
        step = int(state.step)
        inputs = data_loader.load_inputs(step)
        indices, step_count = data_loader.get_step_indices(step)
        # XLA compiles a program mostly on one core, so the two are compiled concurrently.
        with ThreadPoolExecutor(max_workers=2) as executor:
            step_bytes = self.run_steps.estimate_memory_bytes(
                executor, state, inputs, indices, np.int32(step_count)
            )
            refresh_bytes = self.refresh.estimate_memory_bytes(executor, state, inputs)
        memory.check_memory_usage(
            step_bytes.result(),
            "A training step",
            "Lower train.batch_size or data.image_size, or choose a smaller model.",
        )
        memory.check_memory_usage(
            refresh_bytes.result(),
            "The method's refresh between rounds",
            "Lower the method's slots, chains or pool_size, or data.image_size.",
        )
        self._is_memory_checked = True
