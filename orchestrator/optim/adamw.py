"""This module implements AdamW with torch's fused kernel."""

from torch.optim.adamw import adamw

from orchestrator.optim.base import Optimizer, ParamGroup


class AdamW(Optimizer):
    def update(self, group: ParamGroup) -> None:
        first_moments, second_moments = group.slots
        new_full = group.weights[0].new_full
        adamw(
            group.weights,
            group.gradients,
            first_moments,
            second_moments,
            max_exp_avg_sqs=[],
            state_steps=list(new_full((len(group.weights),), group.updates_done)),
            fused=True,
            grad_scale=new_full((), group.grad_divisor),  # The kernel divides as it updates.
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=group.lr,
            weight_decay=group.weight_decay,
            eps=self.config.eps,
            maximize=False,
        )
