"""The answer for one image."""

from typing import Literal

from pydantic import BaseModel, Field

Reason = Literal["uncertain", "unfamiliar", "always_review"]


class ClassProbability(BaseModel):
    label: str
    class_index: int
    probability: float = Field(description="The model's own softmax output.")


class Prediction(BaseModel):
    decision: Literal["accept", "reject"] = Field(
        description="`accept` exactly when `confidence >= threshold`, unless the predicted class "
        "is always reviewed."
    )
    reason: Reason | None = Field(
        description="Why it was rejected: `unfamiliar` if it is unlike the calibration images, "
        "`uncertain` if the class is in doubt, `always_review` if the predicted class is never "
        "answered. Null when accepted."
    )
    explanation: str | None = Field(
        None, description="The reason in a sentence, for people. Null when accepted."
    )
    prediction: ClassProbability
    chance_right: float | None = Field(
        None,
        description="The calibrated probability that the prediction is right. Null if the bundle "
        "was calibrated without labels.",
    )
    confidence: float = Field(description="Higher is safer. Not a probability.")
    threshold: float = Field(description="The one that applied to this answer.")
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
    prediction_id: str | None = Field(
        None, description="Made by the service for each image. Send it back with the true label."
    )

    @property
    def accepted(self) -> bool:
        return self.decision == "accept"
