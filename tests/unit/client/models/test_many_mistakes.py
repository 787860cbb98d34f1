import pytest
from pydantic import ValidationError

import sandfleet_scheduler.api.app  # noqa: F401  (it imports every model that a route takes)
from sandfleet.models.spec.validation import RequestModel


def descendants(model):
    return {model}.union(*map(descendants, model.__subclasses__()))


@pytest.mark.parametrize(
    "model", sorted(descendants(RequestModel), key=str), ids=lambda model: model.__name__
)
def test_no_field_makes_an_error_for_each_of_very_many_items(model):
    for junk in ([None] * 5000, [{"unknown": 1}] * 5000, [[]] * 5000, dict.fromkeys(map(str, range(5000)))):
        for name in model.names():
            with pytest.raises(ValidationError) as refusal:
                model.model_validate({name: junk})
            assert refusal.value.error_count() < 10, name
