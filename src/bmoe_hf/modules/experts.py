"""Experts as orbits of ternary substrates. `bmoe_kernels.reference.experts` specifies what they compute.

Shapes: T tokens, K experts for each token, E experts, hidden size D, intermediate size F.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

import bmoe_kernels
from bmoe_hf._compat.runtime import mark_initialized
from bmoe_hf.modules.base import Float32Module, allows_int8_gradients, extend_parameter, prepare_operand
from bmoe_hf.modules.butterfly import Angles, check_angle_bits
from bmoe_hf.modules.grids import count_planes
from bmoe_hf.modules.names import parse_layer_index
from bmoe_hf.modules.substrates import FloatBank, SubstrateBank
from bmoe_kernels import Activation, variants
from bmoe_kernels.operands import LowRankUpdate, flatten_experts
from bmoe_kernels.reference.butterfly import decode_angles

#: The five rotations: into gate and up, out of gate, out of up, into down, out of down.
ROTATIONS = ("input", "gate", "up", "hidden", "output")
#: A rotation exists once for each expert, once for the layer, or not at all.
ROTATION_SCOPES = ("expert", "layer", "none")
EXPERT_FORMS = ("gated", "ungated", "linear")
MAX_EXPERTS = 2**20
MAX_PLANES = 5
#: By projection, the rotation of its output.
_OUTPUT_ROTATIONS = {"gate": "gate", "up": "up", "down": "output"}

#: The plane count of all substrates, or of each.
PlaneCounts = int | Sequence[int]


def _resolve_levels(num_planes: PlaneCounts, substrate_count: int) -> list[int]:
    """Return the number of grid levels of each substrate."""
    plane_counts = list(num_planes) if isinstance(num_planes, Sequence) else [num_planes] * substrate_count
    is_valid = all(type(count) is int and 1 <= count <= MAX_PLANES for count in plane_counts)
    if len(plane_counts) != substrate_count or not is_valid:
        raise ValueError(
            f"num_planes must be an integer from 1 to {MAX_PLANES}, or a list of num_substrates={substrate_count} "
            f"such integers, got {num_planes}"
        )
    return [3**count for count in plane_counts]


def _resolve_substrate_indices(substrate_of: Sequence[int] | None, num_experts: int, num_substrates: int) -> list[int]:
    """Return the substrate index of each expert."""
    if not 1 <= num_experts <= MAX_EXPERTS:
        raise ValueError(f"num_experts must be from 1 to {MAX_EXPERTS}, got {num_experts}")
    if type(num_substrates) is not int or not 1 <= num_substrates <= num_experts:
        raise ValueError(f"num_substrates must be from 1 to num_experts={num_experts}, got {num_substrates}")
    if substrate_of is None:
        return [expert_index % num_substrates for expert_index in range(num_experts)]
    is_valid = all(type(index) is int and 0 <= index < num_substrates for index in substrate_of)
    if len(substrate_of) != num_experts or not is_valid:
        raise ValueError(
            f"substrate_of must hold num_experts={num_experts} indices below num_substrates={num_substrates}, "
            f"got {substrate_of}"
        )
    return list(substrate_of)


def resolve_rotation_scopes(rotations: Mapping[str, str] | str | None) -> dict[str, str]:
    """Return the scope of each of `ROTATIONS`."""
    scopes = dict.fromkeys(ROTATIONS, rotations) if isinstance(rotations, str) else dict(rotations or {})
    if not set(scopes) <= set(ROTATIONS) or any(scope not in ROTATION_SCOPES for scope in scopes.values()):
        raise ValueError(f"rotations must map names among {ROTATIONS} to one of {ROTATION_SCOPES}, got {rotations}")
    return dict.fromkeys(ROTATIONS, "expert") | scopes


def rotate_rows(matrix: Tensor, rotation: Angles | None, expert_index: int, transpose: bool = False) -> Tensor:
    """Return `matrix @ B^T` for one expert's butterfly B, or `matrix @ B` if `transpose`."""
    if rotation is None:
        return matrix
    operand = rotation(torch.tensor([expert_index], device=matrix.device))
    return bmoe_kernels.rotate(matrix, decode_angles(operand), None, transpose)


class OrbitProjection(Float32Module):
    """The gate, up or down projection of a layer's experts, excluding its input rotation.

    Args:
        substrates: The matrices that the experts share.
        phi: The output rotation, if any.
        num_experts: E.
        gain: Whether to create `gain` (E, rows).
        bias: Whether to create `bias` (E, rows).
    """

    gain: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self, substrates: SubstrateBank | FloatBank, phi: Angles | None, num_experts: int, gain: bool, bias: bool
    ) -> None:
        super().__init__()
        self.substrates = substrates
        self.phi = phi
        shape = (num_experts, substrates.row_count)
        self.register_parameter("gain", nn.Parameter(torch.ones(shape, dtype=torch.float32)) if gain else None)
        self.register_parameter("bias", nn.Parameter(torch.zeros(shape, dtype=torch.float32)) if bias else None)

    def reset_parameters(self) -> None:
        if self.gain is not None:
            nn.init.ones_(self.gain)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, expert_index: Tensor | None = None) -> bmoe_kernels.Projection:
        """Return the kernel operand, for the experts `expert_index` only if given."""
        phi = None if self.phi is None else self.phi(expert_index)
        gain = prepare_operand(self.gain, expert_index)
        bias = prepare_operand(self.bias, expert_index)
        return bmoe_kernels.Projection(self.substrates(), phi, gain, bias)


class OrbitExperts(Float32Module):
    """A layer's experts. Each matrix of expert i is `W_i = B(phi_i) W B(theta_i)^T` for a ternary substrate `W`.

    Args:
        num_experts: E.
        hidden_size: D, the width of a token.
        intermediate_size: F, the width inside an expert.
        num_substrates: From 1, as in the paper, to one for each expert.
        num_planes: The number p of ternary planes, from 1 to 5, for `3 ** p` levels. A list gives each substrate's,
            and a mapping gives either for each of "gate", "up" and "down".
        substrate_of: The substrate index of each expert; by default round-robin.
        rotations: For any of `ROTATIONS`, whether there is one for each "expert" (the default), one for the "layer",
            or "none". A single string applies to all rotations.
        num_stages: The maximum number of stages in a butterfly; by default all.
        gains: Whether each expert has a gain on every output of its matrices.
        gated: Whether an expert is `down(f(gate x) * up x)` or `down(f(up x))`.
        expert_form: "gated" or "ungated", which overrides `gated`; or "linear", as in the paper: an expert is `up x`
            alone, and one float matrix, `w_shared`, projects the experts' weighted sum back to D.
        bias: Whether each expert has a bias on every output of its matrices.
        activation: The function f.
        packed: Whether to start with frozen trits and angle codes in place of latent floats.
        angle_bits: The width of a packed angle: 8, 6 or 4.
        quantise_activations: Whether the input of each matrix multiplication is quantized to int8.
        quantise_substrates: Whether substrates are ternary. If not, they stay float32 even when packed.
        init_std: The standard deviation of the initial weights.
        angle_init_std: The standard deviation of the initial angles, in radians.
        trellis_bytes: For each of "gate", "up" and "down" that is trellis-coded, the length of its `packed_weights`.
            It requires `packed` and `quantise_substrates`.

    Raises:
        ValueError: If an argument is outside the ranges above.
    """

    substrate_of: Tensor

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_substrates: int = 1,
        num_planes: PlaneCounts | Mapping[str, PlaneCounts] = 1,
        substrate_of: Sequence[int] | None = None,
        rotations: Mapping[str, str] | str | None = None,
        num_stages: int | None = None,
        gains: bool = False,
        gated: bool = True,
        expert_form: str | None = None,
        bias: bool = False,
        activation: Activation = Activation(),  # noqa: B008
        packed: bool = False,
        angle_bits: int = 8,
        quantise_activations: bool = True,
        quantise_substrates: bool = True,
        init_std: float = 0.02,
        angle_init_std: float = 0.1,
        trellis_bytes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        if expert_form is None:
            expert_form = "gated" if gated else "ungated"
        if expert_form not in EXPERT_FORMS:
            raise ValueError(f"expert_form must be one of {EXPERT_FORMS}, got {expert_form!r}")
        check_angle_bits(angle_bits)
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_substrates = num_substrates
        self.substrate_indices = _resolve_substrate_indices(substrate_of, num_experts, num_substrates)
        self.expert_form = expert_form
        self.packed = packed
        self.angle_bits = angle_bits
        self.init_std = init_std
        self._activation = activation
        self._quantizes_activations = quantise_activations
        self._quantizes_substrates = quantise_substrates
        self._num_stages = num_stages
        self._angle_init_std = angle_init_std
        self.rotation_scopes = resolve_rotation_scopes(rotations)
        self.initial_rotation_scopes = dict(self.rotation_scopes)
        trellis_bytes = {} if trellis_bytes is None else trellis_bytes

        def build_rotation(name: str) -> Angles | None:
            return self._build_rotation(name, self.rotation_scopes[name])

        def build_bank(name: str, row_count: int, column_count: int) -> SubstrateBank | FloatBank:
            if not quantise_substrates:
                return FloatBank(num_substrates, row_count, column_count, init_std)
            plane_counts = num_planes.get(name, 0) if isinstance(num_planes, Mapping) else num_planes
            levels = _resolve_levels(plane_counts, num_substrates)
            return SubstrateBank(
                levels, row_count, column_count, packed=packed, init_std=init_std, trellis_bytes=trellis_bytes.get(name)
            )

        def build_projection(name: str, row_count: int, column_count: int) -> OrbitProjection:
            bank = build_bank(name, row_count, column_count)
            phi = build_rotation(_OUTPUT_ROTATIONS[name])
            return OrbitProjection(bank, phi, num_experts, gains, bias)

        is_linear = expert_form == "linear"
        self.theta_in = build_rotation("input")
        self.theta_hidden = None if is_linear else build_rotation("hidden")
        self.w_gate = build_projection("gate", intermediate_size, hidden_size) if expert_form == "gated" else None
        self.w_up = build_projection("up", intermediate_size, hidden_size)
        self.w_down = None if is_linear else build_projection("down", hidden_size, intermediate_size)
        shared_shape = (hidden_size, intermediate_size)
        self.w_shared = nn.Parameter(torch.empty(shared_shape, dtype=torch.float32)) if is_linear else None
        self.register_buffer("substrate_of", torch.tensor(self.substrate_indices), persistent=False)
        self._kernel_cache = bmoe_kernels.BoundKernelCache()
        if trellis_bytes != self.get_trellis_bytes():
            raise ValueError(
                f"trellis_bytes must map quantized projections among {list(self.projections())} to byte counts, "
                f"got {trellis_bytes} with quantise_substrates={quantise_substrates}"
            )
        self.reset_parameters()

    def _build_rotation(self, name: str, scope: str) -> Angles | None:
        if scope == "none":
            return None
        width = self.hidden_size if name in ("input", "output") else self.intermediate_size
        count = self.num_experts if scope == "expert" else 1
        return Angles(width, count, self._num_stages, self._angle_init_std, self.packed, self.angle_bits)

    def reset_parameters(self) -> None:
        if self.w_shared is not None:
            nn.init.normal_(self.w_shared, std=self.init_std)

    def reset_buffers(self) -> None:
        self.substrate_of.copy_(torch.tensor(self.substrate_indices, device=self.substrate_of.device))

    @property
    def activation(self) -> Activation:
        """The function f. It is read-only, because a bound kernel holds a copy."""
        return self._activation

    def projections(self) -> dict[str, OrbitProjection]:
        """Return those of "gate", "up" and "down" that `expert_form` has."""
        projections = {"gate": self.w_gate, "up": self.w_up, "down": self.w_down}
        return {name: projection for name, projection in projections.items() if projection is not None}

    def _get_rotation_attributes(self) -> dict[str, tuple[nn.Module, str]]:
        """Return the parent module and the attribute name of each of `ROTATIONS` that `expert_form` has."""
        attributes: dict[str, tuple[nn.Module, str]] = {"input": (self, "theta_in")}
        if self.w_down is not None:
            attributes["hidden"] = (self, "theta_hidden")
        return attributes | {_OUTPUT_ROTATIONS[name]: (module, "phi") for name, module in self.projections().items()}

    def get_rotations(self) -> dict[str, Angles | None]:
        """Return those of `ROTATIONS` that `expert_form` has. A rotation with the scope "none" is None."""
        return {name: getattr(*attribute) for name, attribute in self._get_rotation_attributes().items()}

    def set_rotation(self, name: str, scope: str, rotation: Angles | None) -> None:
        """Replace the rotation `name` with `rotation`, whose number of butterflies is that of `scope`."""
        parent, attribute_name = self._get_rotation_attributes()[name]
        setattr(parent, attribute_name, rotation)
        self.rotation_scopes[name] = scope

    def change_rotation_scope(self, name: str, scope: str) -> None:
        """Rebuild the rotation `name` for `scope`, from copies of its first butterfly or else as the identity.

        Raises:
            ValueError: If the module is offloaded.
        """
        if scope == self.rotation_scopes[name]:
            return
        device = next(self.w_up.substrates.parameters()).device
        if device.type == "meta":
            raise ValueError(f"cannot change the rotation {name!r} of experts that are offloaded or on device 'meta'")
        old_rotation = self.get_rotations()[name]
        with torch.inference_mode(False):  # the angles must be trainable
            with torch.device("meta"):
                rotation = self._build_rotation(name, scope)
            if rotation is not None:
                if old_rotation is None:
                    rotation.to_empty(device=device).assign(torch.zeros((), dtype=torch.float32, device=device))
                else:
                    rotation.copy_butterflies(old_rotation, [0] * len(rotation.angle_bias))
                mark_initialized(rotation.train(self.training))
        self.set_rotation(name, scope, rotation)

    def add_orbits(self, rotations: Iterable[str] | str = ROTATIONS) -> None:
        """Give each expert its own trainable butterfly for each of `rotations`. The output does not change.

        A shared rotation is copied, because the substrates are stored in its basis: a pruned column of the down
        projection is zero only in that basis. An absent rotation starts as the identity.

        Raises:
            ValueError: If a name is not one of `ROTATIONS`, or the module is offloaded.
        """
        names = [rotations] if isinstance(rotations, str) else list(rotations)
        if not set(names) <= set(ROTATIONS):
            raise ValueError(f"rotations must be among {ROTATIONS}, got {names}")
        for name in self.get_rotations():
            if name in names:
                self.change_rotation_scope(name, "expert")

    def get_banks(self) -> list[SubstrateBank]:
        """Return the quantized substrate banks. There are none if `quantise_substrates` is False."""
        return [module for module in self.modules() if isinstance(module, SubstrateBank)]

    def get_trellis_bytes(self) -> dict[str, int]:
        """Return the length of `packed_weights` for each projection that is trellis-coded."""
        byte_counts = {}
        for name, projection in self.projections().items():
            bank = projection.substrates
            if isinstance(bank, SubstrateBank) and bank.trellis_bytes is not None:
                byte_counts[name] = bank.trellis_bytes
        return byte_counts

    def find_changed_planes(self, num_planes: PlaneCounts | Mapping[str, PlaneCounts]) -> dict[str, list[int]] | None:
        """Return each projection's plane counts if they differ from `num_planes`, as after a merge, else None."""
        plane_counts = {}
        has_changed = False
        for name, projection in self.projections().items():
            if isinstance(projection.substrates, SubstrateBank):
                levels = projection.substrates.levels
                plane_counts[name] = [count_planes(level_count) for level_count in levels]
                expected = num_planes[name] if isinstance(num_planes, Mapping) else num_planes
                has_changed |= levels != _resolve_levels(expected, self.num_substrates)
        return plane_counts if has_changed else None

    def get_bound_kernel(self, hidden_states: Tensor) -> Callable[..., Tensor] | None:
        """Return the CPU kernel that an earlier `forward` bound, or None if it does not apply to `hidden_states`."""
        return self._kernel_cache.get_kernel(hidden_states)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        updates: Sequence[LowRankUpdate] = (),
    ) -> Tensor:
        """Return the weighted sum (T, D) of the selected experts' outputs.

        If the module is on the CPU and the inputs are not, it computes on the CPU and copies the result back.

        Args:
            hidden_states: Shape (T, D).
            top_k_index: The experts of each token, shape (T, K). An index outside [0, E) is an empty slot.
            top_k_weights: The routing weights, shape (T, K).
            updates: Added to the matrices for this call, as by LoRA.
        """
        if not hidden_states.is_cpu and self.substrate_of.is_cpu:
            host_inputs = (hidden_states.cpu(), top_k_index.cpu(), top_k_weights.cpu())
            return OrbitExperts.forward(self, *host_inputs, updates=updates).to(hidden_states.device)
        if self.w_shared is None:
            return self._run_experts(hidden_states, top_k_index, top_k_weights, updates)
        weighted_sum = self._run_experts(hidden_states.float(), top_k_index, top_k_weights, updates)
        return nn.functional.linear(weighted_sum, prepare_operand(self.w_shared)).to(hidden_states.dtype)

    def _run_experts(
        self, hidden_states: Tensor, expert_index: Tensor, routing_weights: Tensor, updates: Sequence[LowRankUpdate]
    ) -> Tensor:
        kernel = self.get_bound_kernel(hidden_states)
        if kernel is not None and not updates:
            return kernel(hidden_states, expert_index, routing_weights)
        if hidden_states.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"the last dimension of hidden_states must equal hidden_size={self.hidden_size}, "
                f"got shape {tuple(hidden_states.shape)}"
            )
        is_quantized = self._quantizes_activations and self._quantizes_substrates
        # Only the fused kernel reads angle codes in place. Other paths decode those of every expert in the operand.
        is_fused = is_quantized and self.angle_bits == 8
        selected_experts = None
        if self.packed and not is_fused and 1 < expert_index.numel() < self.num_experts:
            selected_experts, expert_index = self._compact_expert_index(expert_index)
            updates = [
                update._replace(left=update.left[selected_experts], right=update.right[selected_experts])
                for update in updates
            ]
        block = self._build_operand(selected_experts)
        operands = (hidden_states, expert_index, routing_weights, block)
        if not is_quantized:
            return variants.run_float_experts(*operands, self._quantizes_activations, updates)
        output = bmoe_kernels.experts(*operands, updates=updates, int8_gradient=allows_int8_gradients())
        if not updates:
            self._kernel_cache.bind_kernel(
                self,
                hidden_states,
                flatten_experts(block),
                lambda backend: backend.BoundExperts(block, self.hidden_size),
            )
        return output

    def _compact_expert_index(self, expert_index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sorted experts of all slots (T * K,), and `expert_index` (T, K) as positions in that list."""
        selected_experts, order = expert_index.flatten().clamp(0, self.num_experts - 1).sort(stable=True)
        is_filled = (expert_index >= 0) & (expert_index < self.num_experts)
        return selected_experts, torch.where(is_filled, order.argsort().view(expert_index.shape), -1)

    def _build_operand(self, selected_experts: Tensor | None) -> bmoe_kernels.Experts:
        # Calling each submodule runs the offloading and sharding hooks that materialize its tensors.
        return bmoe_kernels.Experts(
            prepare_operand(self.substrate_of, selected_experts),
            None if self.theta_in is None else self.theta_in(selected_experts),
            None if self.theta_hidden is None else self.theta_hidden(selected_experts),
            None if self.w_gate is None else self.w_gate(selected_experts),
            self.w_up(selected_experts),
            None if self.w_down is None else self.w_down(selected_experts),
            self.activation,
        )

    @torch.no_grad()
    def dense(self, expert_index: int) -> dict[str, Tensor]:
        """Return one expert's matrices `gain_i * B(phi_i) W B(theta_i)^T` (rows, columns), by projection name."""
        self.check_expert_indices([expert_index])
        matrices = {}
        for name, projection in self.projections().items():
            theta = self.theta_hidden if name == "down" else self.theta_in
            matrix = projection.substrates.dequantize_matrix(self.substrate_indices[expert_index])
            matrix = rotate_rows(matrix, theta, expert_index)
            matrix = rotate_rows(matrix.T, projection.phi, expert_index).T
            if projection.gain is None:
                matrices[name] = matrix.clone()
            else:
                matrices[name] = matrix * projection.gain[expert_index, :, None]
        return matrices

    def check_expert_indices(self, expert_indices: Sequence[int]) -> None:
        """Raise ValueError unless each of `expert_indices` is an int in [0, E)."""
        if any(type(index) is not int or not 0 <= index < self.num_experts for index in expert_indices):
            raise ValueError(f"expert indices must be from 0 to {self.num_experts - 1}, got {list(expert_indices)}")

    def add_experts(self, like: Sequence[int], noise: float = 0.1) -> None:
        """Append a copy of each expert in `like`, on the same substrate, with `noise` radians (RMS) on its angles."""
        like = list(like)
        self.check_expert_indices(like)
        for name, rotation in self.get_rotations().items():
            if rotation is not None and self.rotation_scopes[name] == "expert":
                rotation.append_copies(like, noise)
        for projection in self.projections().values():
            for name, parameter in list(projection.named_parameters(recurse=False)):
                setattr(projection, name, extend_parameter(parameter, like))
        self.substrate_indices += [self.substrate_indices[expert_index] for expert_index in like]
        self.substrate_of = self.substrate_of.new_tensor(self.substrate_indices)
        self.num_experts = len(self.substrate_indices)

    def pack(self, angle_bits: int | None = None, *, keep_training: bool = True, was_unpacked: bool = False) -> Tensor:
        """Replace latent floats with trits and angle codes. `forward` already uses those trits, so only angles change.

        The arguments are those of `Angles.pack`.

        Returns:
            The change of every angle in radians, flattened, on the CPU.

        Raises:
            ValueError: If `angle_bits` is invalid or a parameter is not finite.
        """
        new_angle_bits = self.angle_bits if angle_bits is None else angle_bits
        check_angle_bits(new_angle_bits)
        for name, parameter in self.named_parameters():
            if not parameter.isfinite().all():
                raise ValueError(f"cannot pack experts whose parameter {name} holds NaN or infinity")
        for bank in self.get_banks():
            bank.pack()
        angle_errors = [torch.empty(0)]
        for module in self.modules():
            if isinstance(module, Angles):
                errors = module.pack(angle_bits, keep_training=keep_training, was_unpacked=was_unpacked)
                angle_errors.append(errors.flatten().cpu())
        self.packed = True
        self.angle_bits = new_angle_bits
        return torch.cat(angle_errors)

    def unpack(self) -> None:
        """Convert the substrates and angles to trainable latent floats. The output does not change."""
        for module in self.modules():
            if isinstance(module, Angles | SubstrateBank):
                module.unpack()
        self.packed = False

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, form={self.expert_form}, activation={self.activation.name}"


def find_orbit_experts(model: nn.Module, layers: Iterable[int] | None = None) -> dict[str, OrbitExperts]:
    """Return the `OrbitExperts` modules of `model` by name, in module order. A name omits any PEFT wrapper.

    Args:
        model: Any module.
        layers: The indices of the decoder layers to include; by default all.

    Raises:
        ValueError: If one of `layers` has no experts.
    """
    modules = {
        name.replace(".base_layer", ""): module
        for name, module in model.named_modules()
        if isinstance(module, OrbitExperts)
    }
    if layers is None:
        return modules
    requested_layers = set(layers)
    available_layers = {parse_layer_index(name) for name in modules}
    if not requested_layers <= available_layers:
        raise ValueError(
            f"layers must be among the layers with experts, {sorted(available_layers)}, "
            f"got {list(requested_layers - available_layers)}"
        )
    return {name: module for name, module in modules.items() if parse_layer_index(name) in requested_layers}
