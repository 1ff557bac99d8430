from dataclasses import replace


def deliver(receiver, parts):
    """What the receiver returns for each part, which is written where it asks, as a channel does."""
    results = []
    for part in parts:
        places = receiver.places(part)
        for place, data in zip(places, part.data, strict=True):
            place[:] = data
        results.append(receiver.add(replace(part, data=places)))
    return results
