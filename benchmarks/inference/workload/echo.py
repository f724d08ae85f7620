"""Models that do nothing, so that all of a request's time is the serving's."""


class Echo:
    def __call__(self, request):
        return request


class BatchEcho:
    def __call__(self, requests):
        return requests
