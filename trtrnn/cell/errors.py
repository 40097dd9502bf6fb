"""The reasons for which a step cannot become a program."""


class Refusal(Exception):
    """The step does something that a program cannot. The message continues "... since it"."""


class MixesRows(Refusal):
    def __init__(self) -> None:
        super().__init__("mixes the rows of the batch, and each row must be computed on its own")


class DependsOnBatch(Refusal):
    """The same step may be accepted when it is traced at the batch size of the call."""


class RowsDiffer(DependsOnBatch):
    def __init__(self) -> None:
        super().__init__(
            "gives each row of the batch other values, which come from no input or state. Pass "
            "them in xs, or close over a tensor whose first axis is the batch"
        )
