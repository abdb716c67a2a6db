"""The task that every client gets. Only a call of the tool can give its answer."""

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the temperature in Boston?"
DEGREES = "37"
MAX_TOKENS = 80
MAX_TURNS = 3


class Weather:
    """A tool that remembers its calls."""

    def __init__(self):
        self.cities = []

        def get_temperature(city: str) -> str:
            """Get the current temperature in a city.

            Args:
                city: The name of the city.
            """
            self.cities.append(city)
            return f"It is {DEGREES} degrees in {city}."

        self.tool = get_temperature

    def check(self, answer):
        assert self.cities, f"no call, and the answer is {answer!r}"
        assert "Boston" in self.cities[0]
        assert DEGREES in answer
