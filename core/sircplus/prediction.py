"""The answer for one image."""

from typing import Literal

from pydantic import BaseModel, Field

Reason = Literal["uncertain", "unfamiliar"]


class ClassProbability(BaseModel):
    label: str
    class_index: int
    probability: float = Field(description="The model's own softmax output.")


class Prediction(BaseModel):
    decision: Literal["accept", "reject"] = Field(
        description="`accept` exactly when `confidence >= threshold`."
    )
    reason: Reason | None = Field(
        description="Why it was rejected: `unfamiliar` if it is unlike the calibration images, "
        "`uncertain` if the class is in doubt. Null when accepted."
    )
    prediction: ClassProbability
    confidence: float = Field(description="Higher is safer. Not a probability.")
    threshold: float
    percentile: float = Field(
        description="The share of correctly classified validation images with a lower confidence."
    )
    scores: dict[str, float] = Field(description="The scores in the answering stage's recipe.")
    percentiles: dict[str, float] = Field(
        description="For `confidence` and each of `scores`, the share of all validation images "
        "with a lower value. Uniform between 0 and 1 while traffic is like the validation set."
    )
    top_k: list[ClassProbability]
    stage: int = Field(
        description="0, or in a cascade 0 for the fast model and 1 for the main one."
    )
    bundle_id: str
    request_id: str | None = None

    @property
    def accepted(self) -> bool:
        return self.decision == "accept"
