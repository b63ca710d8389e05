"""An objective is the loss that a step differentiates.

To add one, write a subclass in a new module here, and return it from `objective_for`. Subclass
`base.SequenceObjective` for a loss on whole sequences, such as a preference loss, and otherwise
`base.Objective`. The shortest example is `standard.CrossEntropy`.
"""

from orchestrator.config.schema import Config
from orchestrator.objectives.base import Objective
from orchestrator.objectives.standard import CrossEntropy, CustomLoss


def objective_for(config: Config) -> Objective:
    return CustomLoss(config.train.loss) if config.train.loss else CrossEntropy()
