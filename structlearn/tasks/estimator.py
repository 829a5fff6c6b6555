"""scikit-learn's estimator protocol, without importing scikit-learn."""

import inspect
from typing import Any, Self

from structlearn.errors import InputError, NotFittedError


class Estimator:
    """A task whose constructor only stores its arguments, each under its own name.

    Attributes that `fit` sets end in an underscore, and `model_` is one of them.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments."""
        known = self.get_params()
        for name in params.keys() - known.keys():
            raise InputError(f"{type(self).__name__} has no {name!r}, only {', '.join(known)}")
        vars(self).update(params)
        return self

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"this {type(self).__name__} is not fitted: call fit or load first"
            )

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags  # only scikit-learn calls this

        inputs = InputTags(two_d_array=False)
        return Tags(estimator_type=None, target_tags=TargetTags(required=True), input_tags=inputs)

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        shown = {name: repr(value) for name, value in self.get_params().items()}
        changed = [f"{k}={text}" for k, text in shown.items() if text != repr(defaults[k].default)]
        return f"{type(self).__name__}({', '.join(changed)})"
